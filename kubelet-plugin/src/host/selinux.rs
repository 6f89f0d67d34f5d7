//! Lets confined containers reach the folders that are mounted into them, on a node that has SELinux.

use std::path::Path;

use rustix::fs::{XattrFlags, setxattr};

use crate::host::driver::Root;

const LABEL: &str = "system_u:object_r:container_file_t:s0";

/// What is made in the folder afterwards inherits the label. A policy may lack it and still let containers in.
pub fn open_to_containers(root: &Root, folder: &Path) {
    if root.kernel_file("sys/fs/selinux/enforce").is_some()
        && let Err(error) = setxattr(folder, "security.selinux", LABEL.as_bytes(), XattrFlags::empty())
    {
        tracing::warn!("SELinux may keep containers out of {}, which cannot be labelled: {error}", folder.display());
    }
}
