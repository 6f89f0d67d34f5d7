//! Devices of other kernel modules that GPU programs use, which containers get only on request.

use tessera_api::gpunode::Check;

use super::Root;
use crate::host::cdi::Mount;
use crate::settings::Extra;

impl Extra {
    /// The folder below `/dev` that has its nodes, what their names start with, and its kernel module.
    fn description(self) -> (&'static str, &'static [&'static str], &'static str) {
        match self {
            Extra::Gds => ("", &["nvidia-fs"], "nvidia-fs"),
            Extra::GdrCopy => ("", &["gdrdrv"], "gdrdrv"),
            Extra::Mofed => ("infiniband/", &["uverbs", "rdma_cm"], "ib_uverbs"),
        }
    }

    /// Its nodes, below `/dev`. A driver container has a `/dev` of its own, and they may be in either.
    pub(super) fn names(self, root: &Root) -> Vec<String> {
        let (folder, prefixes, _) = self.description();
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
        let (_, prefixes, module) = self.description();
        self.names(root).is_empty().then(|| {
            Check::warning(
                "extra-devices",
                format!("gpus.extraDevices asks for {}, and the node has no such device", prefixes[0]),
                format!("run `modprobe {module}` on the node, or take it out of that Helm value"),
            )
        })
    }
}
