use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const V1: &str = include_str!("../../fixtures/record-v1.json");

#[test]
fn a_version_1_record_opens_whole() {
    let record = decode(V1.as_bytes()).unwrap();
    assert_eq!(record.devices[0].id.part, Part::Slice { profile: 19, start: 6 });
    assert_eq!(record.restore["gpu-0000-10-00-0"].mig, Some(false));
    assert!(record.unknown.is_empty() && record.devices.iter().all(|device| device.unknown.is_empty()));
    assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), V1.trim_end());
}

#[test]
fn a_version_1_record_of_a_virtual_machine_opens_whole() {
    let stored = include_str!("../../fixtures/record-v1-vm.json").trim_end();
    let record = decode(stored.as_bytes()).unwrap();
    assert!(record.is_for_vm() && record.devices[0].unknown.is_empty());
    assert_eq!(String::from_utf8(encode(&record).unwrap()).unwrap(), stored);
}

#[test]
fn fields_of_a_later_version_survive_a_rewrite() {
    let mut later = serde_json::to_value(decode(V1.as_bytes()).unwrap()).unwrap();
    later["version"] = 2.into();
    later["colour"] = "red".into();
    later["devices"][0]["weight"] = 3.into();
    let rewritten = decode(&encode(&serde_json::from_value(later.clone()).unwrap()).unwrap()).unwrap();
    assert_eq!(serde_json::to_value(rewritten).unwrap(), later);
}

#[test]
fn an_unknown_kind_of_device_holds_its_whole_gpu_and_keeps_its_name() {
    let mut later = serde_json::to_value(decode(V1.as_bytes()).unwrap()).unwrap();
    later["devices"][0]["id"] = "gpu-0000-10-00-0-lent-3".into();
    let folder = tempfile::tempdir().unwrap();
    Store::open(folder.path().into()).unwrap().put(&serde_json::from_value(later.clone()).unwrap()).unwrap();

    let store = Store::open(folder.path().into()).unwrap();
    assert_eq!(store.damaged(), []);
    let record = store.all().remove(0);
    assert!(record.has_unknown_device());
    assert_eq!(Vec::from_iter(record.held_on("gpu-0000-10-00-0").map(|device| device.id.part)), [Part::Whole]);
    assert_eq!(serde_json::to_value(&record).unwrap(), later);
}

#[test]
fn a_damaged_record_is_set_aside_and_the_others_load() {
    let folder = tempfile::tempdir().unwrap();
    let good = decode(V1.as_bytes()).unwrap();
    Store::open(folder.path().into()).unwrap().put(&good).unwrap();
    let bad = ClaimUid("0".repeat(36));
    fs::write(folder.path().join(format!("{bad}.json")), &V1[..100]).unwrap();
    let store = Store::open(folder.path().into()).unwrap();
    assert_eq!((store.all(), store.damaged()), (vec![Arc::new(good)], vec![bad]));
}

#[test]
fn a_repair_cannot_undo_a_release() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path().into()).unwrap();
    let record = decode(V1.as_bytes()).unwrap();
    store.put(&record).unwrap();
    store.amend(&record).unwrap();
    store.release(&record.uid).unwrap();
    assert!(store.amend(&record).is_err() && !store.is_live(&record.uid));
}

#[test]
fn a_uid_cannot_leave_the_folder() {
    assert!(ClaimUid::try_from(format!("../{}", "0".repeat(33))).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn any_changed_byte_is_noticed(at in 0..V1.trim_end().len(), flip in 1u8..) {
        let mut bytes = V1.as_bytes().to_vec();
        bytes[at] ^= flip;
        prop_assert!(decode(&bytes).is_err());
    }
}

#[test]
fn a_blank_file_becomes_its_record_or_leaves_no_trace() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Store::open(folder.path().into()).unwrap();
    let record = decode(V1.as_bytes()).unwrap();
    let files = || storage::names_in(folder.path());

    let store = open();
    store.make_blank(&record.uid).unwrap();
    store.discard_blank(&record.uid).unwrap();
    assert_eq!(files(), [""; 0]);

    store.make_blank(&record.uid).unwrap();
    assert_eq!(files().len(), 1);
    assert!(open().all().is_empty() && files().is_empty(), "a plugin that was killed here has lost nothing");

    let store = open();
    store.make_blank(&record.uid).unwrap();
    store.put(&record).unwrap();
    store.make_blank(&record.uid).unwrap();
    store.discard_blank(&record.uid).unwrap();
    assert_eq!(open().get(&record.uid).as_deref(), Some(&record));
}
