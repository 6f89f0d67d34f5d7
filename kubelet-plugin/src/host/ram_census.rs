//! Counts the RAM that each container of the node holds, from `/proc`.

use std::collections::BTreeMap;
use std::fs;

use crate::host::processes;

/// How the kernel lists shared memory that is no file of a volume.
const NAMELESS: [&str; 4] = ["/dev/zero", "/memfd:", "/SYSV", "[anon_shmem:"];

/// One container of the node.
#[derive(Clone, Debug, Default)]
pub struct Container {
    /// Its pod's UID.
    pub pod: String,
    pub name: Option<String>,
    pub pids: Vec<u32>,
    /// The RAM that the kernel cannot take back from it.
    pub held_bytes: u64,
}

/// The node's containers and its available RAM, at one moment.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub containers: Vec<Container>,
    pub available_bytes: u64,
}

/// Reads a line such as `RssAnon: 12 kB` in a file of `/proc`.
fn bytes_in(file: &str, fields: [&str; 2]) -> [u64; 2] {
    let text = fs::read(file).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    fields.map(|field| {
        let kib =
            text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok());
        kib.unwrap_or(0) * 1024
    })
}

/// What is stored in `/dev/shm` and in volumes with `medium: Memory` counts whether or not it is mapped.
fn bytes_in_memory_volumes(pid: u32, mountinfo: &str) -> u64 {
    let writable = mountinfo.lines().filter(|line| line.contains(" - tmpfs ")).filter_map(|line| {
        let fields = Vec::from_iter(line.split(' '));
        let [_id, _parent, device, _root, mount_point, options, ..] = fields[..] else { return None };
        options.starts_with("rw").then_some((device, mount_point))
    });
    let used = |path: &str| {
        let status = rustix::fs::statvfs(format!("/proc/{pid}/root{path}")).ok()?;
        Some(status.f_blocks.saturating_sub(status.f_bfree) * status.f_frsize)
    };
    BTreeMap::from_iter(writable).into_values().filter_map(used).sum()
}

/// What the kernel says of one process's RAM.
struct ProcessRam {
    private_bytes: u64,
    shared_bytes: u64,
    /// By inode, the sizes of its mappings of shared memory that is in no volume. CUDA's pinned memory is of this kind.
    nameless: BTreeMap<u64, u64>,
}

/// Reads lines such as `7f00-7f80 rw-s 00000000 00:01 4242 /dev/zero (deleted)`.
fn nameless_mappings(maps: &str) -> BTreeMap<u64, u64> {
    let inode_and_size = |line: &str| {
        let [range, _access, _offset, _device, inode, name, ..] = Vec::from_iter(line.split_whitespace())[..] else {
            return None;
        };
        if !NAMELESS.iter().any(|prefix| name.starts_with(prefix)) {
            return None;
        }
        let (start, end) = range.split_once('-')?;
        Some((inode.parse().ok()?, u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?))
    };
    let mut sizes = BTreeMap::new();
    for (inode, size) in maps.lines().filter_map(inode_and_size) {
        *sizes.entry(inode).or_default() += size;
    }
    sizes
}

impl ProcessRam {
    fn read(pid: u32) -> ProcessRam {
        let [private_bytes, shared_bytes] = bytes_in(&format!("/proc/{pid}/status"), ["RssAnon:", "RssShmem:"]);
        let maps =
            if shared_bytes == 0 { Vec::new() } else { fs::read(format!("/proc/{pid}/maps")).unwrap_or_default() };
        ProcessRam { private_bytes, shared_bytes, nameless: nameless_mappings(&String::from_utf8_lossy(&maps)) }
    }
}

/// Shared memory counts once, however many processes map it.
fn held_by(processes: &[ProcessRam], in_volumes: u64) -> u64 {
    let private: u64 = processes.iter().map(|process| process.private_bytes).sum();
    let shared = processes.iter().map(|process| process.shared_bytes);
    let mut mapped: BTreeMap<u64, u64> = BTreeMap::new();
    for (inode, size) in processes.iter().flat_map(|process| &process.nameless) {
        let largest = mapped.entry(*inode).or_default();
        *largest = (*largest).max(*size);
    }
    // A mapping can be far larger than the part of it that has been touched.
    let nameless = mapped.values().sum::<u64>().min(shared.clone().sum());
    private + (nameless + in_volumes).max(shared.max().unwrap_or(0))
}

fn container_of(pids: Vec<u32>) -> Option<Container> {
    let mountinfo = processes::mountinfo(pids.first()?);
    let pod = processes::pod_in(&mountinfo)?;
    let of_processes = Vec::from_iter(pids.iter().copied().map(ProcessRam::read));
    let held_bytes = held_by(&of_processes, bytes_in_memory_volumes(pids[0], &mountinfo));
    Some(Container { pod, name: processes::container_in(&mountinfo), pids, held_bytes })
}

impl Census {
    pub fn take() -> Census {
        let mut by_namespace: BTreeMap<_, Vec<u32>> = BTreeMap::new();
        for pid in processes::pids().filter_map(|pid| pid.parse().ok()) {
            if let Ok(namespace) = fs::read_link(format!("/proc/{pid}/ns/mnt")) {
                by_namespace.entry(namespace).or_default().push(pid);
            }
        }
        let [available_bytes, _] = bytes_in("/proc/meminfo", ["MemAvailable:", "MemTotal:"]);
        Census { containers: by_namespace.into_values().filter_map(container_of).collect(), available_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// A process with 1Gi of its own, that has touched so much of the shared memory that it maps.
    fn mapping(touched_gib: u64, mappings: &[(u64, u64, &str)]) -> ProcessRam {
        let line = |(inode, gib, name): &(u64, u64, &str)| {
            format!("7f0000000000-{:x} rw-s 00000000 00:01 {inode}      {name}\n", 0x7f00_0000_0000 + gib * GIB)
        };
        let maps = String::from_iter(mappings.iter().map(line)) + "1000-2000 rw-p 00000000 00:00 0 \n";
        ProcessRam { private_bytes: GIB, shared_bytes: touched_gib * GIB, nameless: nameless_mappings(&maps) }
    }

    #[test]
    fn pinned_memory_counts_for_each_process_and_beside_the_files_in_volumes() {
        let pinned = |inode| mapping(8, &[(inode, 8, "/dev/zero (deleted)")]);
        assert_eq!(held_by(&[pinned(1)], 8 * GIB), 17 * GIB);
        assert_eq!(held_by(&[pinned(1), pinned(2)], 0), 18 * GIB);
        assert_eq!(
            held_by(&[mapping(6, &[(1, 2, "/memfd:a b (deleted)"), (2, 4, "/SYSV00 (deleted)")])], GIB),
            8 * GIB
        );
    }

    #[test]
    fn what_several_processes_map_counts_once_and_what_none_has_touched_does_not() {
        let worker = |name| mapping(8, &[(1, 8, name)]);
        assert_eq!(held_by(&["/dev/zero (deleted)"; 3].map(worker), 0), 11 * GIB);
        assert_eq!(held_by(&["/dev/shm/store"; 3].map(worker), 8 * GIB), 11 * GIB);
        assert_eq!(held_by(&[mapping(1, &[(1, 100, "/dev/zero (deleted)")])], 0), 2 * GIB);
    }
}
