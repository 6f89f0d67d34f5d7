//! Checks that no sibling modules of a crate need each other, directly or in a ring.
//!
//! A module needs its sibling if it, or a module inside it, names something from inside that sibling. A parent and its
//! children may use each other, and test modules may use anything.

mod modules;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use serde_json::Value;

use self::modules::{ItemPath, Modules};
use crate::cluster::{items, text};
use crate::machine::{Machine, Run};

/// The kinds of Cargo target that are not checked.
const UNCHECKED_TARGETS: [&str; 4] = ["test", "bench", "example", "custom-build"];

/// For a module and a sibling that it needs, the names of the items that it uses.
type Dependencies = BTreeMap<(ItemPath, ItemPath), BTreeSet<String>>;

/// The two siblings that hold these modules. `None` if one of the modules is, or holds, the other.
fn siblings(user: &[String], used: &[String]) -> Option<(ItemPath, ItemPath)> {
    let fork = user.iter().zip(used).position(|(left, right)| left != right)?;
    Some((user[..=fork].to_vec(), used[..=fork].to_vec()))
}

fn dependencies(modules: &Modules) -> Dependencies {
    let mut needs = Dependencies::new();
    for (user, item) in modules.references() {
        if let Some(pair) = siblings(user, &modules.home_of(&item)) {
            needs.entry(pair).or_default().extend(item.last().cloned());
        }
    }
    needs
}

/// Names the modules of a ring, and then what each uses of the others.
fn describe(ring: &BTreeSet<&ItemPath>, needs: &Dependencies) -> String {
    let mut lines = vec![format!("a ring of {}", ring.iter().map(|module| module.join("::")).join(", "))];
    for ((user, used), names) in needs {
        if ring.contains(user) && ring.contains(used) {
            lines.push(format!("    {} -> {}: {}", user.join("::"), used.join("::"), names.iter().join(", ")));
        }
    }
    lines.join("\n")
}

/// A description of each ring in a crate.
fn rings(modules: &Modules) -> Vec<String> {
    let needs = dependencies(modules);
    let mut graph = DiGraphMap::<&ItemPath, ()>::new();
    for (user, used) in needs.keys() {
        graph.add_edge(user, used, ());
    }
    let rings = tarjan_scc(&graph).into_iter().filter(|component| component.len() > 1);
    rings.map(|ring| describe(&BTreeSet::from_iter(ring), &needs)).sorted().collect()
}

/// The root file of each library and program of the workspace.
fn crate_roots(machine: &Machine) -> Result<Vec<PathBuf>> {
    let mut cargo = machine.command("cargo");
    cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(&machine.repo);
    let metadata: Value = cargo.output_of()?.parse().context("reading the output of cargo metadata")?;
    let targets = items(&metadata["packages"]).iter().flat_map(|package| items(&package["targets"]));
    let checked = targets.filter(|target| !UNCHECKED_TARGETS.contains(&text(&target["kind"][0])));
    Ok(checked.map(|target| PathBuf::from(text(&target["src_path"]))).collect())
}

pub fn check(machine: &Machine) -> Result<()> {
    let roots = crate_roots(machine)?;
    ensure!(!roots.is_empty(), "cargo metadata lists no crates");
    let mut found = Vec::new();
    for root in roots {
        for ring in rings(&Modules::read(&root)?) {
            found.push(format!("{} has {ring}", root.display()));
        }
    }
    ensure!(
        found.is_empty(),
        "sibling modules need each other; move an item to where it belongs, or pass a part instead of the whole:\n{}",
        found.join("\n")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The rings of a crate that has these files, by their paths from the folder of `lib.rs`.
    fn rings_in_files(files: &[(&str, &str)]) -> Result<Vec<String>> {
        let folder = tempfile::tempdir()?;
        for (name, source) in files {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().unwrap())?;
            fs::write(file, source)?;
        }
        Ok(rings(&Modules::read(&folder.path().join("lib.rs"))?))
    }

    fn rings_in(source: &str) -> Vec<String> {
        rings_in_files(&[("lib.rs", source)]).unwrap()
    }

    #[test]
    fn a_ring_is_named_with_the_items_that_make_it() {
        let source = "
            mod cache { use crate::queue::{Queue, order::Rank as Order}; use crate::clock::Clock; }
            mod queue { use super::cache::{self, Cache}; mod order {} }
            mod clock {}";
        let ring = "a ring of cache, queue\n    cache -> queue: Queue, Rank\n    queue -> cache: Cache, cache";
        assert_eq!(rings_in(source), [ring]);
    }

    #[test]
    fn a_ring_can_go_through_several_modules_and_their_children() {
        let source = "
            mod a { mod inner { use crate::b::B; } }
            mod b { use crate::c::*; }
            mod c { use crate::a::inner::A; }";
        assert_eq!(rings_in(source), ["a ring of a, b, c\n    a -> b: B\n    b -> c: *\n    c -> a: A"]);
    }

    #[test]
    fn paths_count_in_code_and_in_macros_but_not_in_text() {
        let with_body =
            |body: &str| rings_in(&format!("mod a {{ fn run() {{ {body} }} }} mod b {{ use crate::a::run; }}"));
        for body in [
            "crate::b::help();",
            "let list: Vec<super::b::help> = Vec::new();",
            "use crate::b::help;",
            "assert!(wrap(1, crate::b::help::<u8>()));",
            "json!({key: super::b::help});",
        ] {
            assert_eq!(with_body(body), ["a ring of a, b\n    a -> b: help\n    b -> a: run"], "{body}");
        }
        for body in ["/* crate::b::help() */", r#"println!("crate::b::help");"#, "use other::b::help;"] {
            assert_eq!(with_body(body), [""; 0], "{body}");
        }
    }

    #[test]
    fn a_re_export_hides_no_ring() {
        let source = "
            pub use a::Inner as Outer;
            mod a { use crate::b::B; }
            mod b { use crate::Outer; }";
        assert_eq!(rings_in(source), ["a ring of a, b\n    a -> b: B\n    b -> a: Outer"]);
    }

    #[test]
    fn a_re_export_makes_no_ring() {
        let source = "
            mod a { pub use crate::base::Base; use crate::b::B; }
            mod b { use crate::a::Base; }
            mod base {}";
        assert_eq!(rings_in(source), [""; 0]);
    }

    #[test]
    fn a_parent_and_its_children_may_use_each_other() {
        assert_eq!(rings_in("mod parent { use self::child::Child; mod child { use super::Parent; } }"), [""; 0]);
    }

    #[test]
    fn test_modules_are_left_out() {
        let with_condition = |condition: &str| {
            rings_in(&format!(
                "mod a {{ use crate::b::B; }} mod b {{ #[cfg({condition})] mod more {{ use crate::a::A; }} }}"
            ))
        };
        assert_eq!(with_condition("test"), [""; 0]);
        assert_eq!(with_condition("all(test, unix)"), [""; 0]);
        assert_eq!(with_condition("not(test)").len(), 1);
        assert_eq!(with_condition("unix").len(), 1);
    }

    #[test]
    fn modules_are_read_from_their_files() {
        let files = [
            ("lib.rs", "mod outer; #[cfg(test)] mod tests;"),
            ("outer.rs", "mod a; mod b;"),
            ("outer/a.rs", "use super::b::B;"),
            ("outer/b/mod.rs", "mod inner;"),
            ("outer/b/inner.rs", "use super::super::a::A;"),
        ];
        let ring = "a ring of outer::a, outer::b\n    outer::a -> outer::b: B\n    outer::b -> outer::a: A";
        assert_eq!(rings_in_files(&files).unwrap(), [ring]);
    }

    #[test]
    fn a_file_that_is_missing_or_is_not_rust_is_an_error() {
        assert!(rings_in_files(&[("lib.rs", "mod missing;")]).is_err());
        assert!(rings_in_files(&[("lib.rs", "mod {")]).is_err());
    }
}
