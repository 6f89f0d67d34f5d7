//! What selectors mean. In the tables, `GPU` stands for `device.attributes['gpu.nvidia.com']` and `MEMORY` for
//! `device.capacity['gpu.nvidia.com'].memory`.

use serde_json::json;

use super::{DeviceView, Selector, SelectorError};

pub(super) fn h100(uuid: &str) -> DeviceView {
    view(json!({
        "name": "gpu-0",
        "attributes": {
            "productName": {"string": "NVIDIA H100 80GB HBM3"},
            "uuid": {"string": uuid},
            "index": {"int": 3},
            "gpu.nvidia.com/migCapable": {"bool": true},
            "driverVersion": {"version": "570.86.15"},
            "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
        },
        "capacity": {"memory": {"value": "80Gi"}},
    }))
}

fn view(device: serde_json::Value) -> DeviceView {
    DeviceView::new("gpu.nvidia.com", &serde_json::from_value(device).unwrap())
}

pub(super) fn compile(expression: &str) -> Result<Selector, SelectorError> {
    let expression = expression.replace("GPU", "device.attributes['gpu.nvidia.com']");
    Selector::compile(&expression.replace("MEMORY", "device.capacity['gpu.nvidia.com'].memory"))
}

fn evaluate(expression: &str) -> Result<bool, SelectorError> {
    compile(expression).unwrap_or_else(|error| panic!("{expression}: {error}")).matches(&h100("0123"))
}

/// Reports every row that fails, not only the first.
#[track_caller]
fn assert_rows<T: std::fmt::Debug>(rows: &[&str], run: impl Fn(&str) -> T, expected: impl Fn(&T) -> bool) {
    let wrong: Vec<_> = rows.iter().map(|row| (row, run(row))).filter(|(_, outcome)| !expected(outcome)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[track_caller]
fn assert_true(rows: &[&str]) {
    assert_rows(rows, evaluate, |outcome| *outcome == Ok(true));
}

#[test]
fn selectors_and_views_can_be_shared() {
    fn shareable<T: Send + Sync + std::fmt::Debug>() {}
    shareable::<Selector>();
    shareable::<DeviceView>();
    assert_eq!(compile(" true ").unwrap().expression(), " true ");
}

#[test]
fn device() {
    assert_true(&[
        "device.driver == 'gpu.nvidia.com' && !device.allowMultipleAllocations",
        "GPU.index == 3 && GPU['index'] == 3 && GPU.migCapable",
        "device.attributes['resource.kubernetes.io'].pcieRoot == 'pci0000:00'",
        "device.attributes[device.driver].index == 3",
        "has(GPU.index) && !has(GPU.missing) && 'index' in GPU && !('missing' in GPU)",
        "device.attributes['other'] == {} && {} == device.capacity['other'] && size(device.attributes.other) == 0",
        "has(device.attributes.other) && !('other' in device.attributes) && size(device.attributes) == 2",
        "device.capacity == {'gpu.nvidia.com': {'memory': MEMORY}}",
        "{'gpu.nvidia.com': {'memory': MEMORY}} == device.capacity && device.capacity != device.attributes",
        "device.attributes.exists(domain, device.attributes[domain].exists(id, id == 'pcieRoot'))",
        "type(GPU.index) == int && type(GPU.uuid) == string && type(device.attributes) == map",
    ]);
    assert_eq!(evaluate("GPU.index == 4"), Ok(false));
    let shared = view(json!({"name": "a", "allowMultipleAllocations": true}));
    assert_eq!(compile("device.allowMultipleAllocations").unwrap().matches(&shared), Ok(true));
}

#[test]
fn an_unreadable_value_fails_every_selector() {
    let outcome = |device| compile("true").unwrap().matches(&view(device));
    let version = outcome(json!({"name": "a", "attributes": {"v": {"version": "1"}}}));
    assert!(matches!(version, Err(SelectorError::Failed(_))));
    let list = outcome(json!({"name": "a", "attributes": {"v": {"ints": [1]}}}));
    assert!(matches!(list, Err(SelectorError::Unsupported(_))));
    let huge = outcome(json!({"name": "a", "capacity": {"v": {"value": "1e40"}}}));
    assert!(matches!(huge, Err(SelectorError::Unsupported(_))));
}

#[test]
fn logic_numbers_and_macros() {
    assert_true(&[
        "(GPU.missing || true) && (true || GPU.missing) && !(GPU.missing && false) && !(false && GPU.missing)",
        "true ? true : GPU.missing",
        "GPU.index == 3.0 && GPU.index == 3u && GPU.index < 3.5 && 2u < GPU.index && -1 < 0u",
        "GPU.index != '3' && GPU.index in [1.0, 3.0] && GPU.index * 2 % 4 - 1 == 1",
        "int('12') == 12 && uint(1) == 1u && double(GPU.index) == 3.0 && bool('true') && string(1.5) == '1.5'",
        "[1, 2].all(x, x > 0) && [1, 2].exists(x, x > 1) && [1, 2].exists_one(x, x == 2)",
        "[1, 2, 3].filter(x, x > 1).map(x, x * 2) == [4, 6] && [1, 2].map(x, x > 1, -x) == [-2]",
        "[0, 1].exists(x, 1 / x == 1) && ![0, 1].all(x, 1 / x == 0)",
        "cel.bind(g, GPU, cel.bind(n, g.index, n == 3 && g.migCapable))",
        "cel.bind(x, 1, cel.bind(x, x + 1, x == 2) && x == 1)",
        "cel.bind(unused, GPU.missing, true)",
        "cel.bind(m, GPU.missing, m || true) && cel.bind(m, GPU.missing, !has(GPU.missing) || m == 1)",
        "cel.bind(a, GPU.missing, cel.bind(b, [a], true || b == [])) && cel.bind(sets, [1], sets.contains(sets, [1]))",
        "[1, 2].all(i, cel.bind(n, i * 2, [n].exists(n, n > i)))",
        "cel.bind(device, {'a': 1}, device.a == 1)",
    ]);
}

#[test]
fn optionals() {
    assert_true(&[
        "GPU.?index.orValue(0) == 3 && GPU.?missing.orValue(7) == 7 && GPU[?'index'].value() == 3",
        "GPU.?index.orValue(GPU.missing) == 3 && GPU.?index.or(optional.of(GPU.missing)).hasValue()",
        "GPU.?missing.or(GPU.?absent).or(GPU.?index) == optional.of(3)",
        "device.attributes[?'other'].hasValue() && !device.attributes[?'other'].id.hasValue()",
        "GPU.?index.optMap(n, n + 1).value() == 4 && !GPU.?index.optFlatMap(n, optional.none()).hasValue()",
        "[?GPU.?missing, ?GPU.?index] == [3] && {?'a': GPU.?missing} == {}",
        "[1, 2].first().value() == 1 && [1, 2].last().value() == 2 && ![].first().hasValue()",
        "[GPU.?missing, GPU.?index].unwrapOpt() == [3] && optional.unwrap([optional.ofNonZeroValue(0)]) == []",
    ]);
}

#[test]
fn strings() {
    assert_true(&[
        "GPU.productName.lowerAscii().contains('h100') && 'aé'.upperAscii() == 'Aé'",
        "GPU.productName.startsWith('NVIDIA') && GPU.productName.endsWith('3')",
        "GPU.productName.split(' ')[1] == 'H100' && 'a b c'.split(' ', 2) == ['a', 'b c']",
        "'aXbX'.replace('X', '') == 'ab' && 'aXbX'.replace('X', '-', 1) == 'a-bX' && ' a\\n'.trim() == 'a'",
        "size('héé') == 3 && 'héé'.size() == 3 && 'héllo'.substring(1, 3) == 'él' && 'hé'.charAt(1) == 'é'",
        "'éaéa'.indexOf('a') == 1 && 'éaéa'.indexOf('a', 2) == 3 && 'a'.indexOf('b') == -1 && ''.indexOf('') == 0",
        "'éaéa'.lastIndexOf('a') == 3 && 'éaéa'.lastIndexOf('a', 2) == 1 && 'ab'.lastIndexOf('') == 2",
        "['a', 'b'].join('-') == 'a-b' && ['a', 'b'].join() == 'ab' && strings.quote('\"') == r'\"\\\"\"'",
        "'%s-%d%% %s!'.format(['a', GPU.index, true]) == 'a-3% true!'",
    ]);
}

#[test]
fn regular_expressions() {
    assert_true(&[
        "GPU.productName.matches('^NVIDIA (A|H)[0-9]{3} ') && matches(GPU.productName, '(?i)h100')",
        "!GPU.productName.matches('^H100') && GPU.uuid.matches('^' + '01')",
        r"'-a'.matches(r'\ba') && !'k'.matches(r'(?i)[\W]') && !'K'.matches('(?i)[^k]')",
        r"!'a\nb'.matches('a.b') && 'a\nb'.matches('(?s)a.b') && !'a\n'.matches('a$') && 'a\n'.matches('(?m)a$')",
        "']-'.matches('^[]a][a-]$') && 'f'.matches('[[:xdigit:]]') && !'aB'.matches('(?i:a)b')",
        "GPU.productName.find('[0-9]+GB') == '80GB' && 'abc'.find('[0-9]') == ''",
        "'abc'.find('a|ab') == 'a' && 'aaa'.find('a+?') == 'a' && 'aaaa'.find('a{2,3}') == 'aaa'",
        "GPU.productName.findAll('[0-9]+') == ['100', '80', '3'] && 'a1b2'.findAll('[0-9]', 1) == ['1']",
        "'baab'.findAll('a*') == ['', 'aa', ''] && 'a'.findAll('a', 0) == [] && 'aa'.findAll('^a', -1) == ['a']",
    ]);
}

#[test]
fn lists_and_sets() {
    assert_true(&[
        "[1, 1, 2].isSorted() && !['b', 'a'].isSorted() && [].isSorted()",
        "[1, 2].sum() == 3 && [0.5, 1.0].sum() == 1.5 && [].sum() == 0 && [2, 1, 3].min() == 1 && [2, 3].max() == 3",
        "[1, 2, 1].indexOf(1) == 0 && [1, 2, 1].lastIndexOf(1) == 2 && ['a'].indexOf('b') == -1",
        "[3, 1, 3].distinct().sort().reverse() == [3, 1] && [[1], [2]].flatten().slice(1, 2) == [2]",
        "lists.range(3) == [0, 1, 2] && ['bb', 'a'].sortBy(s, size(s)) == ['a', 'bb']",
        "sets.contains([1, 2], [2.0]) && !sets.contains([1], [2]) && sets.contains([], [])",
        "sets.equivalent([1, 2], [2, 1, 1]) && !sets.equivalent([1, 2], [1])",
        "sets.intersects([1, 3], [GPU.index]) && !sets.intersects([1], [])",
    ]);
}

#[test]
fn quantities() {
    assert_true(&[
        "MEMORY == quantity('81920Mi') && MEMORY != quantity('80G') && MEMORY in [quantity('80Gi')]",
        "MEMORY.compareTo(quantity('40Gi')) == 1 && quantity('200M').compareTo(quantity('0.2G')) == 0",
        "MEMORY.isGreaterThan(quantity('80G')) && !MEMORY.isLessThan(MEMORY)",
        "MEMORY.asInteger() == 85899345920 && quantity('1.5k').isInteger() && quantity('1E').isInteger()",
        "!quantity('1500m').isInteger() && !quantity('10E').isInteger()",
        "quantity('50k').add(20).sub(quantity('100k')).sub(-50000).asInteger() == 20",
        "quantity('1.5Ki').asApproximateFloat() > 1535.9 && quantity('50k').asApproximateFloat() == 50000.0",
        "quantity('500m').asApproximateFloat() == 0.5 && quantity('0e99').asApproximateFloat() == 0.0",
        "sign(quantity('-1n')) == -1 && MEMORY.sign() == 1 && sign(quantity('0')) == 0",
        "isQuantity('1.3Gi') && !isQuantity('1,3G') && !isQuantity('200K') && !isQuantity('') && !isQuantity('1.2.3')",
    ]);
}

#[test]
fn versions() {
    assert_true(&[
        "GPU.driverVersion == semver('570.86.15') && GPU.driverVersion == semver('570.86.15+build')",
        "GPU.driverVersion != '570.86.15' && !('570.86.15' == GPU.driverVersion) && !(GPU.driverVersion == null)",
        "GPU.driverVersion.isGreaterThan(semver('570.9.0')) && semver('1.0.0-rc.1').isLessThan(semver('1.0.0'))",
        "semver('1.0.0-2').compareTo(semver('1.0.0-10')) == -1",
        "cel.bind(v, GPU.driverVersion, [v.major(), v.minor(), v.patch()] == [570, 86, 15])",
        "isSemver('1.0.0') && !isSemver('v1.0.0') && !isSemver('1.0', false)",
        "!isSemver('1.0.0-99999999999999999999')",
        "semver('v01.2', true) == semver('1.2.0') && semver('1.00.00-rc', true) == semver('1.0.0-rc')",
        "isSemver('7', true) && !isSemver('1.2-rc', true) && !isSemver('1+b', true) && !isSemver('', true)",
    ]);
}

#[test]
fn missing_keys_come_with_a_hint() {
    for (expression, key, closest) in [
        ("GPU.productname == ''", "productname", Some("productName")),
        ("GPU.idnex == 0 || false", "idnex", Some("index")),
        ("cel.bind(g, GPU, g.prodctNam == '')", "prodctNam", Some("productName")),
        ("GPU.memory == 1", "memory", Some("device.capacity['gpu.nvidia.com'].memory")),
        ("GPU.pcieRoot == ''", "pcieRoot", Some("device.attributes['resource.kubernetes.io'].pcieRoot")),
        ("device.attributes['nvidia.com'].index == 0", "index", Some("device.attributes['gpu.nvidia.com'].index")),
        ("GPU['gpu.nvidia.com/uuid'] == ''", "gpu.nvidia.com/uuid", Some("device.attributes['gpu.nvidia.com'].uuid")),
        ("cel.bind(n, GPU.indx, n != 1)", "indx", Some("index")),
        ("GPU.colour == ''", "colour", None),
    ] {
        let expected = SelectorError::NoSuchKey { key: key.to_owned(), closest: closest.map(str::to_owned) };
        assert_eq!(evaluate(expression), Err(expected), "{expression}");
    }
    assert_eq!(evaluate("GPU.UUID").unwrap_err().to_string(), "no such key: UUID (did you mean uuid?)");
}

#[test]
fn failures_say_what_went_wrong() {
    for (expression, message) in [
        ("GPU.index", "the result must be a bool, but its type is int"),
        ("GPU.driverVersion == '570.86.15'", "== does not apply to (kubernetes.Semver, string); compare versions"),
        ("dyn(MEMORY) > 5", "> does not apply to (kubernetes.Quantity, int); compare quantities"),
        ("GPU.driverVersion.isLessThan(MEMORY)", "isLessThan does not apply to"),
        ("GPU.uuid < 3", "< does not apply to (string, int)"),
        ("GPU.index.matches('3')", "matches does not apply to (int, string)"),
        ("GPU.uuid.reverse() == []", "reverse does not apply to (string)"),
        ("GPU.uuid + 1 == 1", "add does not apply"),
        ("1 / (GPU.index - 3) == 0", "division by zero"),
        ("[9223372036854775807, 1].sum() == 0", "integer overflow"),
        ("[1][GPU.index] == 1", "list index out of range"),
        ("[].min() == 1", "min: the list is empty"),
        ("quantity('80GB') == MEMORY", "'80GB' is not a quantity"),
        ("quantity('1m').asInteger() == 0", "not a 64-bit integer"),
        ("semver('8.0') == GPU.driverVersion", "'8.0' is not a semantic version"),
        ("GPU.?missing.value()", "optional.none()"),
    ] {
        let outcome = evaluate(expression);
        assert!(matches!(&outcome, Err(SelectorError::Failed(text)) if text.contains(message)), "{outcome:?}");
    }
}

#[test]
fn unsupported_is_found_in_a_branch_that_never_runs() {
    let rows = [
        "url('https://example.com').getHost() == ''",
        "isIP('::1')",
        "cidr('10.0.0.0/8').prefixLength() == 8",
        "format.dns1123Label().validate('a').hasValue()",
        "GPU.all(id, value, true)",
        "[1].transformList(i, v, v) == [1]",
        "duration('1s') < duration('2s')",
        "math.abs(1) == 1",
        "GPU.index.includes(3)",
        "quantity('1', '2') == MEMORY",
        "'a'.lowerAscii(1) == 'a'",
        "lowerAscii('a') == 'a'",
        "'%.2f'.format([1.0]) == ''",
        r"'a'.matches(r'\pL')",
        "'a'.matches('(a*)*')",
        "'a'.matches('a{1001}')",
        "'a'.matches('(')",
        "'&'.matches('[a&&b]')",
        "'a'.matches('(?x)a')",
        "'a'.matches('a{1, 2}')",
        "device.name == ''",
        "unknown",
        "cel.bind(x, 1, true) && x",
        "other.bind(x, 1, true)",
        "Message{field: 1}",
        "lists.range(GPU.index) == []",
        "1 +",
    ];
    let run = |row: &str| compile(&format!("true || {row}"));
    assert_rows(&rows, run, |outcome| matches!(outcome, Err(SelectorError::Unsupported(_))));
}

#[test]
fn values_without_an_exact_answer_are_unsupported() {
    let rows = [
        "quantity('1.5Ki').isInteger()",
        "quantity('1.5Ki').isInteger() && GPU.missing",
        "GPU.missing && quantity('1.5Ki').isInteger()",
        "isQuantity('Gi')",
        "isQuantity('1e40')",
        "quantity('9e27').add(quantity('9e27')) == MEMORY",
        "string(1e6) == '1e+06'",
        "'a'.indexOf('a', 5) == -1",
        "'%s'.format([[1]]) == '[1]'",
        r"'a'.matches(r'\p' + 'L')",
        r"'é'.matches(r'\w')",
        "[GPU.index, GPU.uuid].max() == 3",
        "{GPU.index: 1, 3: 2}[3] == 2",
    ];
    assert_rows(&rows, evaluate, |outcome| matches!(outcome, Err(SelectorError::Unsupported(_))));
    assert_eq!(evaluate("isQuantity('Gi') || true"), Ok(true));
    assert!(matches!(evaluate("GPU.missing"), Err(SelectorError::NoSuchKey { .. })));
}

#[test]
fn may_read() {
    let run = |row: &str| compile(row).unwrap().may_read(&["uuid", "parentUUID"]);
    let independent = [
        "device.driver == 'uuid' && GPU.productName == 'x' && GPU['index'] == 1",
        "MEMORY.isLessThan(quantity('1')) && device.capacity['a'].uuid == MEMORY",
        "cel.bind(g, GPU, g.productName == 'x')",
        "cel.bind(d, device, cel.bind(a, d.attributes, a[d.driver].index == 1))",
        "cel.bind(g, GPU, cel.bind(g, {'uuid': 1}, g.uuid == 1))",
        "has(GPU.uuid) && 'parentUUID' in GPU && 'a' in device.attributes",
        "GPU.?index.orValue(1) == 1 && device.attributes[?'a'].orValue({}).index == 1",
        "device.attributes[?'a'].optMap(g, g.index).hasValue()",
        "['A100', 'H100'].exists(name, GPU.productName.contains(name))",
    ];
    assert_rows(&independent, run, |reads| !reads);
    let dependent = [
        "GPU.uuid == 'x'",
        "GPU['parentUUID'] == 'x'",
        "GPU.?uuid.orValue('') == 'x'",
        "device['attributes'][?'other'][?'uuid'].hasValue()",
        "cel.bind(g, GPU, g.uuid == 'x')",
        "cel.bind(g, GPU, g).uuid == 'x'",
        "cel.bind(g, GPU, cel.bind(g, 1, true) && g.uuid == 'x')",
        "GPU['uu' + 'id'] == 'x'",
        "device['attri' + 'butes'].a.index == 1",
        "GPU.exists(id, id == 'x')",
        "GPU == {}",
        "device.attributes == {}",
        "[GPU][0].index == 1",
        "{'g': GPU}.g.index == 1",
        "[device].exists(d, true)",
        "(true ? {} : GPU).uuid == 'x'",
        "(true ? device.attributes : GPU).uuid == 'x'",
        "device.attributes[?'a'].optMap(g, g.uuid).hasValue()",
        "GPU.uuid in {}",
        "has(device.attributes[GPU.uuid].index)",
    ];
    assert_rows(&dependent, run, |reads| *reads);
}
