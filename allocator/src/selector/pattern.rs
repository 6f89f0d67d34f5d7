//! Regular expressions for `matches`, `find` and `findAll`, where the `regex` crate reads them as Go does.
//!
//! The two agree on ASCII text, apart from syntax that only one of them has or that they read differently, such as
//! `[a&&b]`. All of that is refused, as is repeating something that can be empty, and every invalid pattern.

use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::ast::{self, AssertionKind, Ast, ClassSetBinaryOp, ClassSetItem, Flag, FlagsItemKind, GroupKind};
use regex_syntax::hir::translate::TranslatorBuilder;
use regex_syntax::hir::{Hir, HirKind};

/// The most characters and classes in a pattern, with its repetitions written out.
pub(super) const MAX_STEPS: usize = 1000;
const MAX_DEPTH: u32 = 48;

#[derive(Debug)]
pub(super) struct Pattern {
    regex: Regex,
    size: usize,
}

/// Fails at any syntax that Go and the `regex` crate do not read alike.
struct CommonSyntax;

impl ast::Visitor for CommonSyntax {
    type Output = ();
    type Err = ();

    fn finish(self) -> Result<(), ()> {
        Ok(())
    }

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), ()> {
        use AssertionKind::{EndLine, EndText, NotWordBoundary, StartLine, StartText, WordBoundary};
        let common = match ast {
            Ast::Flags(set) => are_common(&set.flags),
            Ast::Group(group) => {
                !matches!(group.kind, GroupKind::CaptureName { .. }) && group.flags().is_none_or(are_common)
            }
            Ast::Assertion(assertion) => {
                matches!(assertion.kind, StartLine | EndLine | StartText | EndText | WordBoundary | NotWordBoundary)
            }
            Ast::Literal(literal) => is_plain(literal),
            Ast::Repetition(repetition) => !matches!(*repetition.ast, Ast::Repetition(_)),
            _ => true,
        };
        if common { Ok(()) } else { Err(()) }
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), ()> {
        let common = match item {
            ClassSetItem::Bracketed(_) => false,
            ClassSetItem::Literal(literal) => is_plain(literal),
            ClassSetItem::Range(range) => is_plain(&range.start) && is_plain(&range.end),
            _ => true,
        };
        if common { Ok(()) } else { Err(()) }
    }

    fn visit_class_set_binary_op_pre(&mut self, _: &ClassSetBinaryOp) -> Result<(), ()> {
        Err(())
    }
}

fn are_common(flags: &ast::Flags) -> bool {
    flags.items.iter().all(|item| {
        matches!(
            item.kind,
            FlagsItemKind::Negation
                | FlagsItemKind::Flag(Flag::CaseInsensitive | Flag::MultiLine | Flag::DotMatchesNewLine)
        )
    })
}

fn is_plain(literal: &ast::Literal) -> bool {
    literal.c.is_ascii() && !matches!(literal.kind, ast::LiteralKind::HexFixed(_) | ast::LiteralKind::HexBrace(_))
}

/// `None` if something that can be empty is repeated.
fn size(hir: &Hir) -> Option<usize> {
    Some(match hir.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Capture(capture) => size(&capture.sub)?,
        HirKind::Repetition(repetition) if repetition.sub.properties().minimum_len() == Some(0) => return None,
        HirKind::Repetition(repetition) => {
            size(&repetition.sub)?.saturating_mul(repetition.max.unwrap_or(repetition.min).max(1) as usize)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().try_fold(0, |sum: usize, part| Some(sum.saturating_add(size(part)?)))?
        }
        _ => 1,
    })
}

impl Pattern {
    pub(super) fn compile(source: &str) -> Result<Pattern, String> {
        Pattern::compile_common(source)
            .ok_or_else(|| format!("the regular expression {source:.60} is invalid, too large, or uses rare syntax"))
    }

    fn compile_common(source: &str) -> Option<Pattern> {
        // Go takes `a{1, 2}` for plain text.
        let mut counts = source.split('{').skip(1).filter_map(|rest| rest.split('}').next());
        if counts.any(|count| count.contains(' ')) {
            return None;
        }
        let ast = ast::parse::ParserBuilder::new().nest_limit(MAX_DEPTH).build().parse(source).ok()?;
        ast::visit(&ast, CommonSyntax).ok()?;
        let hir = TranslatorBuilder::new().unicode(false).utf8(false).build().translate(source, &ast).ok()?;
        let size = size(&hir).filter(|&size| size <= MAX_STEPS)?;
        Some(Pattern { regex: RegexBuilder::new(source).unicode(false).build().ok()?, size })
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// Successive matches. As in Go, an empty match right after another is passed over.
    pub(super) fn find_all<'a>(&'a self, subject: &'a str) -> Result<impl Iterator<Item = &'a str>, String> {
        // Go's `\s` leaves out the vertical tab.
        if !subject.is_ascii() || subject.contains('\x0b') {
            return Err("a regular expression is applied to text that is not plain ASCII".into());
        }
        Ok(self.regex.find_iter(subject.as_bytes()).map(|found| &subject[found.range()]))
    }
}
