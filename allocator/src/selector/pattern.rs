//! Regular expressions as Go reads them, for `matches`, `find` and `findAll`.
//!
//! The `cel` crate offers only `matches`, in Rust's dialect (`\w` and `\b` cover Unicode, `[a&&b]` is an intersection)
//! and with no bound on the work of compiling. Here a pattern becomes a short list of steps, and a search tries
//! alternatives in order of preference, visiting each step at most once per position.
//!
//! Unicode classes, `\Q`, numeric escapes, named groups, flags other than `i`, `m` and `s`, and repeating something
//! that can be empty are refused, as is every invalid pattern.

use std::ops::Range;

/// The most steps in a compiled pattern.
pub(super) const MAX_STEPS: usize = 1000;
/// The deepest nesting of groups.
const MAX_GROUP_DEPTH: usize = 16;

const WORD: &str = "09AZ__az";
/// The POSIX classes, each as pairs of bounds.
const NAMED_CLASSES: [(&str, &str); 10] = [
    ("[:alnum:]", "09AZaz"),
    ("[:alpha:]", "AZaz"),
    ("[:blank:]", "\t\t  "),
    ("[:digit:]", "09"),
    ("[:lower:]", "az"),
    ("[:punct:]", "!/:@[`{~"),
    ("[:space:]", "\t\r  "),
    ("[:upper:]", "AZ"),
    ("[:word:]", WORD),
    ("[:xdigit:]", "09AFaf"),
];

#[derive(Debug)]
pub(super) struct Pattern {
    steps: Vec<Step>,
    classes: Vec<Class>,
}

/// Offsets are relative to the step, so a run of steps can be copied or moved.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// Takes one character of the class with this index.
    Take(usize),
    /// Goes on at the first offset, and at the second if that fails.
    Fork(isize, isize),
    Jump(isize),
    /// Tests the characters before and after the position.
    Assert(fn(Option<char>, Option<char>) -> bool),
}

#[derive(Debug)]
struct Class {
    members: Vec<Member>,
    negated: bool,
    ignore_case: bool,
}

#[derive(Clone, Copy, Debug)]
enum Member {
    Span(char, char),
    Ascii { bounds: &'static str, negated: bool },
}

impl Class {
    fn contains(&self, c: char) -> bool {
        // The Kelvin sign and the long s are the only other characters that fold to ASCII letters.
        let cases = match c {
            _ if !self.ignore_case => [c; 2],
            '\u{212a}' => ['k', 'K'],
            '\u{17f}' => ['s', 'S'],
            _ => [c.to_ascii_lowercase(), c.to_ascii_uppercase()],
        };
        let listed = self.members.iter().any(|member| match *member {
            Member::Span(low, high) => cases.iter().any(|c| (low..=high).contains(c)),
            Member::Ascii { bounds, negated } => negated != cases.iter().any(|&c| within(bounds, c)),
        });
        listed != self.negated
    }
}

fn within(bounds: &str, c: char) -> bool {
    bounds.as_bytes().chunks_exact(2).any(|pair| (char::from(pair[0])..=char::from(pair[1])).contains(&c))
}

fn is_word(c: Option<char>) -> bool {
    c.is_some_and(|c| within(WORD, c))
}

impl Pattern {
    pub(super) fn compile(source: &str) -> Result<Self, String> {
        let mut parser = Parser { rest: source, classes: Vec::new() };
        match parser.alternatives(Flags::default(), 0) {
            Some(piece) if parser.rest.is_empty() => Ok(Self { steps: piece.steps, classes: parser.classes }),
            _ => Err(format!("the regular expression '{source:.64}' is invalid, too large or uses uncommon syntax")),
        }
    }

    /// The most comparisons that one character of the subject can cause.
    pub(super) fn size(&self) -> usize {
        let members =
            |step: &Step| if let Step::Take(class) = step { self.classes[*class].members.len().max(1) } else { 1 };
        self.steps.iter().map(members).sum()
    }

    /// The leftmost match that starts at or after `from`.
    pub(super) fn find(&self, subject: &[char], from: usize) -> Option<Range<usize>> {
        let mut visited = vec![false; self.steps.len() * (subject.len() + 1)];
        let mut pending = Vec::new();
        for start in from..=subject.len() {
            pending.push((0, start));
            while let Some((index, at)) = pending.pop() {
                let Some(step) = self.steps.get(index) else { return Some(start..at) };
                if std::mem::replace(&mut visited[at * self.steps.len() + index], true) {
                    continue;
                }
                let go = |offset| (index.wrapping_add_signed(offset), at);
                let (before, after) = (subject[..at].last().copied(), subject.get(at).copied());
                match *step {
                    Step::Take(class) if after.is_some_and(|c| self.classes[class].contains(c)) => {
                        pending.push((index + 1, at + 1));
                    }
                    Step::Assert(holds) if holds(before, after) => pending.push(go(1)),
                    Step::Fork(first, second) => pending.extend([go(second), go(first)]),
                    Step::Jump(offset) => pending.push(go(offset)),
                    Step::Take(_) | Step::Assert(_) => {}
                }
            }
        }
        None
    }
}

#[derive(Clone, Copy, Default)]
struct Flags {
    ignore_case: bool,
    multi_line: bool,
    dot_matches_newline: bool,
}

/// The steps for part of a pattern.
struct Piece {
    steps: Vec<Step>,
    can_be_empty: bool,
}

impl Piece {
    fn assert(holds: fn(Option<char>, Option<char>) -> bool) -> Self {
        Self { steps: vec![Step::Assert(holds)], can_be_empty: true }
    }

    fn len(&self) -> isize {
        self.steps.len() as isize
    }

    fn or(self, other: Self) -> Self {
        let steps = [&[Step::Fork(1, self.len() + 2)], &self.steps[..], &[Step::Jump(other.len() + 1)], &other.steps];
        Self { steps: steps.concat(), can_be_empty: self.can_be_empty || other.can_be_empty }
    }

    fn repeat(self, min: usize, max: Option<usize>, lazy: bool) -> Option<Self> {
        let copies = max.unwrap_or(min + 1);
        if copies < min || copies * self.steps.len() > MAX_STEPS || (self.can_be_empty && max != Some(1)) {
            return None;
        }
        let fork = |skip| if lazy { Step::Fork(skip, 1) } else { Step::Fork(1, skip) };
        let mut steps = self.steps.repeat(min);
        for remaining in (1..=(copies - min) as isize).rev() {
            steps.push(fork(remaining * (self.len() + 1) + isize::from(max.is_none())));
            steps.extend(&self.steps);
        }
        if max.is_none() {
            steps.push(Step::Jump(-self.len() - 1));
        }
        Some(Self { steps, can_be_empty: self.can_be_empty || min == 0 })
    }
}

/// Recursive descent, in which `None` refuses the pattern.
struct Parser<'a> {
    rest: &'a str,
    classes: Vec<Class>,
}

impl Parser<'_> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    /// Reads up to the end of the pattern or of the group.
    fn alternatives(&mut self, mut flags: Flags, depth: usize) -> Option<Piece> {
        let mut all = self.sequence(&mut flags, depth)?;
        while self.eat("|") {
            all = Some(all.or(self.sequence(&mut flags, depth)?)).filter(|all| all.steps.len() <= MAX_STEPS)?;
        }
        Some(all)
    }

    fn sequence(&mut self, flags: &mut Flags, depth: usize) -> Option<Piece> {
        let mut sequence = Piece { steps: Vec::new(), can_be_empty: true };
        while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
            let atom = if self.eat("(") {
                let inner = if self.eat("?") { self.flags(*flags)? } else { (*flags, true) };
                match inner {
                    (inner, true) => self.group(inner, depth + 1)?,
                    (changed, false) => {
                        *flags = changed;
                        continue;
                    }
                }
            } else {
                self.atom(*flags)?
            };
            let piece = self.repetition(atom)?;
            sequence.steps.extend(piece.steps);
            sequence.can_be_empty &= piece.can_be_empty;
            if sequence.steps.len() > MAX_STEPS {
                return None;
            }
        }
        Some(sequence)
    }

    /// Reads the flags after `(?`, and tells whether a group follows or they apply to the rest of the current one.
    fn flags(&mut self, mut flags: Flags) -> Option<(Flags, bool)> {
        loop {
            match self.next()? {
                'i' => flags.ignore_case = true,
                'm' => flags.multi_line = true,
                's' => flags.dot_matches_newline = true,
                end @ (':' | ')') => return Some((flags, end == ':')),
                _ => return None,
            }
        }
    }

    fn group(&mut self, flags: Flags, depth: usize) -> Option<Piece> {
        if depth > MAX_GROUP_DEPTH {
            return None;
        }
        self.alternatives(flags, depth).filter(|_| self.eat(")"))
    }

    fn repetition(&mut self, atom: Piece) -> Option<Piece> {
        if !self.rest.starts_with(['*', '+', '?', '{']) {
            return Some(atom);
        }
        let (min, max) = match self.next()? {
            '*' => (0, None),
            '+' => (1, None),
            '?' => (0, Some(1)),
            _ => {
                let count = |text: &str| text.parse().ok().filter(|n: &usize| *n <= MAX_STEPS && n.to_string() == text);
                let (counts, rest) = self.rest.split_once('}')?;
                self.rest = rest;
                let (min, max) = counts.split_once(',').unwrap_or((counts, counts));
                (count(min)?, if max.is_empty() { None } else { Some(count(max)?) })
            }
        };
        atom.repeat(min, max, self.eat("?"))
    }

    fn atom(&mut self, flags: Flags) -> Option<Piece> {
        let (members, negated) = match self.next()? {
            '*' | '+' | '?' | '{' => return None,
            '^' if flags.multi_line => return Some(Piece::assert(|before, _| before.is_none_or(|c| c == '\n'))),
            '$' if flags.multi_line => return Some(Piece::assert(|_, after| after.is_none_or(|c| c == '\n'))),
            c if c == '^' || (c == '\\' && self.eat("A")) => return Some(Piece::assert(|before, _| before.is_none())),
            c if c == '$' || (c == '\\' && self.eat("z")) => return Some(Piece::assert(|_, after| after.is_none())),
            '\\' if self.eat("b") => return Some(Piece::assert(|before, after| is_word(before) != is_word(after))),
            '\\' if self.eat("B") => return Some(Piece::assert(|before, after| is_word(before) == is_word(after))),
            '\\' => (vec![self.escape()?], false),
            '.' if flags.dot_matches_newline => (Vec::new(), true),
            '.' => (vec![Member::Span('\n', '\n')], true),
            '[' => self.bracket()?,
            c => (vec![Member::Span(c, c)], false),
        };
        if flags.ignore_case && members.iter().any(|member| matches!(member, Member::Span(_, '\u{80}'..))) {
            return None;
        }
        self.classes.push(Class { members, negated, ignore_case: flags.ignore_case });
        Some(Piece { steps: vec![Step::Take(self.classes.len() - 1)], can_be_empty: false })
    }

    fn escape(&mut self) -> Option<Member> {
        let c = self.next()?;
        let named = |bounds| Some(Member::Ascii { bounds, negated: c.is_ascii_uppercase() });
        let literal = match c {
            'd' | 'D' => return named("09"),
            's' | 'S' => return named("\t\n\x0c\r  "),
            'w' | 'W' => return named(WORD),
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            _ if c.is_ascii() && !c.is_ascii_alphanumeric() => c,
            _ => return None,
        };
        Some(Member::Span(literal, literal))
    }

    /// Reads the members after `[`, and whether they are negated.
    fn bracket(&mut self) -> Option<(Vec<Member>, bool)> {
        let negated = self.eat("^");
        let mut members = Vec::new();
        while members.is_empty() || !self.eat("]") {
            if self.rest.starts_with("[:") {
                let (_, bounds) = NAMED_CLASSES.into_iter().find(|(name, _)| self.eat(name))?;
                members.push(Member::Ascii { bounds, negated: false });
                continue;
            }
            members.push(match self.member()? {
                Member::Span(low, _) if !self.rest.starts_with("-]") && self.eat("-") => match self.member()? {
                    Member::Span(high, _) if low <= high => Member::Span(low, high),
                    _ => return None,
                },
                member => member,
            });
        }
        Some((members, negated))
    }

    fn member(&mut self) -> Option<Member> {
        if self.eat("\\") { self.escape() } else { self.next().map(|c| Member::Span(c, c)) }
    }
}
