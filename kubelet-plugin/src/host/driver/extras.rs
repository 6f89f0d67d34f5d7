//! Devices of other kernel modules that GPU programs use, which containers get only on request.

use tessera_api::gpunode::Check;

use super::Root;
use crate::host::cdi::Mount;
use crate::settings::Extra;

/// Where a kind of device has its nodes, and what makes them.
struct Description {
    /// Below `/dev`.
    folder: &'static str,
    /// What the names of the nodes start with.
    prefixes: &'static [&'static str],
    module: &'static str,
}

impl Extra {
    fn description(self) -> Description {
        match self {
            Extra::Gds => Description { folder: "", prefixes: &["nvidia-fs"], module: "nvidia-fs" },
            Extra::GdrCopy => Description { folder: "", prefixes: &["gdrdrv"], module: "gdrdrv" },
            Extra::Mofed => {
                Description { folder: "infiniband/", prefixes: &["uverbs", "rdma_cm"], module: "ib_uverbs" }
            }
        }
    }

    /// Its nodes, below `/dev`. A driver container has a `/dev` of its own, and they may be in either.
    pub(super) fn names(self, root: &Root) -> Vec<String> {
        let Description { folder, prefixes, .. } = self.description();
        let folders = [root.file(format!("dev/{folder}")), root.node_file(format!("/dev/{folder}"))];
        let mut names = Vec::from_iter(folders.into_iter().flatten().flat_map(|found| root.names_in(&found)));
        names.retain(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        names.sort();
        names.dedup();
        names.iter().map(|name| format!("{folder}{name}")).collect()
    }

    pub fn mounts(self, root: &Root) -> Vec<Mount> {
        let paths = if self == Extra::Gds { &["/run/udev", "/etc/cufile.json"][..] } else { &[] };
        paths.iter().filter_map(|path| Some(Mount { host: root.node_file(path)?, container: path.into() })).collect()
    }

    /// A finding if the node has none of its nodes.
    pub fn check(self, root: &Root) -> Option<Check> {
        if !self.names(root).is_empty() {
            return None;
        }
        let Description { prefixes, module, .. } = self.description();
        Some(Check::warning(
            "extra-devices",
            format!("gpus.extraDevices asks for {}, and the node has no such device", prefixes[0]),
            format!("run `modprobe {module}` on the node, or take it out of that Helm value"),
        ))
    }
}
