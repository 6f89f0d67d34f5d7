//! That no expression exhausts the stack, runs away or panics.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::SelectorError;
use super::pattern::Pattern;
use super::syntax::{MAX_BYTES, MAX_DEPTH, MAX_NODES};
use super::tests::{compile, h100};

/// Compiles and evaluates on three quarters of a 2 MiB stack, which leaves the rest to a caller.
fn run(expression: &str) -> Result<bool, SelectorError> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(1536 << 10);
        builder.spawn_scoped(scope, || compile(expression)?.matches(&h100("0123"))).unwrap().join().unwrap()
    })
}

#[track_caller]
fn assert_refused(expression: &str, reason: &str) {
    let outcome = compile(expression);
    let refused = matches!(&outcome, Err(SelectorError::Unsupported(text)) if text.contains(reason));
    assert!(refused, "{expression:.80}: {outcome:?}");
}

fn nest(before: &str, core: &str, after: &str, count: usize) -> String {
    format!("{}{core}{}", before.repeat(count), after.repeat(count))
}

#[test]
fn every_depth_is_evaluated_or_refused() {
    for (before, core, after) in [
        ("(", "true", ")"),
        ("!(", "true", ")"),
        ("dyn(", "true", ")"),
        ("[", "true", "][0]"),
        ("{1: ", "true", "}"),
        ("false || true && true == !dyn(", "true", ")"),
        ("true == dyn(1 + 1 * -{1: ", "1", "})"),
        ("false ? false : ", "true", ""),
        ("cel.bind(x, 1, ", "true", ")"),
        ("cel.bind(x, ", "true", ", x)"),
        ("[1].all(x, ", "true", ")"),
        ("optional.none().orValue(", "true", ")"),
        ("", "''", ".trim()"),
        ("", "GPU", ".a"),
        ("", "[1]", ".map(x, [[[[x]]]])"),
        ("", "1", " + 1"),
    ] {
        let supported = |count| !matches!(run(&nest(before, core, after, count)), Err(SelectorError::Unsupported(_)));
        let deepest = (1..).take_while(|&count| supported(count)).count();
        assert!((4..=usize::from(MAX_DEPTH) + 1).contains(&deepest), "{before}{core}{after}: {deepest}");
        assert!(!supported((MAX_BYTES - 64) / (before.len() + after.len())));
    }
}

#[test]
fn wide_expressions_are_limited_by_size() {
    assert_eq!(run(&nest("", "true", "&&true", MAX_NODES / 2 - 1)), Ok(true));
    assert_eq!(run(&nest("GPU.productName == 'A100' || ", "GPU.index == 3", "", 150)), Ok(true));
    assert_eq!(run(&format!("GPU.uuid in [{}'0123']", format!("'{:040}',", 0).repeat(200))), Ok(true));
    assert_refused(&nest("", "true", "&&true", MAX_NODES / 2), "terms and operators");
    assert_refused(&nest("", "true", " ", MAX_BYTES), "longer than");
    assert_refused(&"[".repeat(MAX_BYTES), "levels deep");
    assert_refused(&format!("device{} + {}", ".a".repeat(2000), "(".repeat(100)), "levels deep");
}

#[test]
fn runaway_work_is_refused() {
    for expression in [
        nest("[0, 1, 2, 3, 4, 5, 6, 7, 8, 9].all(x, ", "true", ")", 6),
        nest("GPU.all(x, ", "true", ")", 4),
        nest("GPU.uuid.split('').all(x, ", "true", ")", 3),
        format!("cel.bind(x, GPU.uuid, {})", nest("cel.bind(x, x + x + x + x, ", "x == ''", ")", 12)),
        format!("cel.bind(x, [1], {})", nest("cel.bind(x, [x, x, x, x], ", "x == x", ")", 12)),
        nest("", "GPU.uuid", ".replace('', GPU.uuid)", 4),
        nest("", "[1]", ".map(x, [x, x, x, x, x, x, x, x]).flatten()", 7),
        "lists.range(9223372036854775807) == []".to_owned(),
        "lists.range(1000).distinct() == []".to_owned(),
        "sets.contains(lists.range(1000), lists.range(1000))".to_owned(),
        "lists.range(1000).all(x, GPU.uuid.matches('a{900}'))".to_owned(),
    ] {
        assert_refused(&expression, "too much work");
    }
    assert_eq!(run("lists.range(50).all(a, lists.range(50).all(b, a + b < 100))"), Ok(true));
    assert_eq!(run(&format!("'{}'.matches('(a|aa)+b')", "a".repeat(200))), Ok(false));
}

const LEAVES: &str = "true; false; null; 0; 1; -1; 3u; 2.5; 1e300; 0.0/0.0; 9223372036854775807; -9223372036854775808; \
    ''; 'é€'; 'uuid'; '%s%d'; '[0-9]*'; '1.5Gi'; '-9e27'; '1.2.3'; b'\\xff'; []; [2, 1]; ['a', 'b']; {}; x; int; \
    device; device.attributes; GPU; GPU.uuid; GPU.index; GPU.driverVersion; GPU.?missing; MEMORY";

/// Each `#` is a place for a subexpression.
const FORMS: &str = "(# && #); (# || #); !(#); -(#); (# ? # : #); (# == #); (# != #); (# < #); (# in #); (# + #); \
    (# - #); (# * #); (# / #); (# % #); (#)[#]; (#)[?#]; (#).uuid; (#).?uuid; has((#).uuid); [#, #]; [?#]; {#: #}; \
    {?#: #}; cel.bind(x, #, #); (#).all(x, #); (#).exists_one(x, #); (#).map(x, #); (#).filter(x, #); \
    (#).sortBy(x, #); (#).optMap(x, #); (#).orValue(#); (#).or(#); (#).value(); optional.ofNonZeroValue(#); size(#); \
    int(#); uint(#); double(#); string(#); bytes(#); type(#); dyn(#); (#).charAt(#); (#).substring(#, #); \
    (#).replace(#, #, #); (#).split(#, #); (#).join(#); (#).format(#); (#).indexOf(#, #); (#).lastIndexOf(#); \
    (#).matches(#); (#).findAll(#, #); (#).sum(); (#).min(); (#).isSorted(); (#).sort(); (#).distinct(); \
    (#).slice(#, #); (#).flatten(#); (#).unwrapOpt(); sets.equivalent(#, #); quantity(#); (#).add(#); (#).sub(#); \
    (#).asInteger(); (#).asApproximateFloat(); semver(#, #); (#).compareTo(#); (#).major()";

fn expressions() -> impl Strategy<Value = String> {
    let choices = |table: &'static str| select(table.split("; ").collect::<Vec<_>>());
    let tree = choices(LEAVES).prop_map(str::to_owned).prop_recursive(3, 24, 2, move |inner| {
        (choices(FORMS), [inner.clone(), inner.clone(), inner.clone(), inner])
            .prop_map(|(form, parts)| parts.iter().fold(form.to_owned(), |form, part| form.replacen('#', part, 1)))
    });
    (tree.clone(), tree).prop_map(|(left, right)| format!("cel.bind(x, 1, [{left}] == [{right}])"))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn generated_expressions_depend_only_on_what_they_may_read(expression in expressions()) {
        if let Ok(selector) = compile(&expression) {
            let one = selector.matches(&h100("0123"));
            let other = selector.matches(&h100("é"));
            prop_assert!(selector.may_read(&["uuid"]) || one.ok() == other.ok());
        }
    }

    #[test]
    fn mangled_expressions_never_panic(
        expression in expressions(),
        edits in prop::collection::vec((any::<Index>(), 0..4_usize, r"[ -~\n\x00é😀]{0,3}"), 1..4),
    ) {
        let mut chars: Vec<char> = expression.chars().collect();
        for (at, removed, inserted) in edits {
            let at = at.index(chars.len());
            chars.splice(at..chars.len().min(at + removed), inserted.chars());
        }
        let _ = run(&String::from_iter(chars));
    }

    #[test]
    fn mangled_patterns_never_panic(source in r"[\]\[(){}|*+?^$\\:,.ai019é-]{0,12}", subject in "[a0é]{0,5}") {
        if let Ok(pattern) = Pattern::compile(&source) {
            prop_assert!(pattern.find_all(&subject).is_ok_and(|mut found| found.all(|text| subject.contains(text))) == subject.is_ascii());
        }
    }
}
