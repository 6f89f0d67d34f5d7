//! A machine's sysfs as a FUSE file system. The kernel caches nothing of it, so every call sees the current state.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, LockOwner,
    OpenAccMode, OpenFlags, Owner, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use tessera_simulator::sysfs::{Node, Tree, describe};
use tessera_simulator::{Machine, State};

/// The size that sysfs reports for every attribute.
const PAGE: u32 = 4096;

type Result<T> = std::result::Result<T, Errno>;

pub struct Sysfs(Mutex<View>);

struct View {
    machine: Machine,
    /// The state that `tree` describes.
    state: Arc<State>,
    tree: Tree,
    /// By inode number less one. A path keeps its number even while it does not exist.
    paths: Vec<PathBuf>,
    inodes: HashMap<PathBuf, INodeNo>,
    /// What each open file held when it was last read from the start, so that a reader never gets parts of two texts.
    texts: HashMap<FileHandle, String>,
    opened: u64,
}

/// One entry of a folder.
struct Entry {
    inode: INodeNo,
    kind: FileType,
    name: PathBuf,
}

impl Sysfs {
    pub fn new(machine: Machine) -> Self {
        let mut view = View {
            machine,
            state: Arc::default(),
            tree: Tree::default(),
            paths: Vec::new(),
            inodes: HashMap::new(),
            texts: HashMap::new(),
            opened: 0,
        };
        view.inode(Path::new(""));
        Self(Mutex::new(view))
    }

    fn view(&self) -> MutexGuard<'_, View> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl View {
    fn inode(&mut self, path: &Path) -> INodeNo {
        *self.inodes.entry(path.to_owned()).or_insert_with(|| {
            self.paths.push(path.to_owned());
            INodeNo(self.paths.len() as u64)
        })
    }

    fn path(&self, inode: INodeNo) -> PathBuf {
        self.paths[inode.0 as usize - 1].clone()
    }

    fn node(&mut self, path: &Path) -> Result<Node> {
        let state = self.machine.snapshot().map_err(failure)?;
        if !Arc::ptr_eq(&state, &self.state) {
            self.tree = describe(&state);
            self.state = state;
        }
        self.tree.get(path).cloned().ok_or(Errno::ENOENT)
    }

    fn node_at(&mut self, inode: INodeNo) -> Result<Node> {
        self.node(&self.path(inode))
    }

    fn attributes(&mut self, path: &Path) -> Result<FileAttr> {
        let node = self.node(path)?;
        let (perm, size) = match &node {
            Node::Folder => (0o755, 0),
            Node::Link(_) => (0o777, 0),
            Node::File { text: None, .. } => (0o200, PAGE),
            Node::File { control: None, .. } => (0o444, PAGE),
            Node::File { .. } => (0o644, PAGE),
        };
        Ok(FileAttr {
            ino: self.inode(path),
            size: size.into(),
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: kind(&node),
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: PAGE,
        })
    }

    /// Not even root may open an attribute for what it does not do.
    fn open(&mut self, inode: INodeNo, mode: OpenAccMode) -> Result<FileHandle> {
        let Node::File { text, control } = self.node_at(inode)? else { return Err(Errno::EISDIR) };
        if (text.is_none() && mode != OpenAccMode::O_WRONLY) || (control.is_none() && mode != OpenAccMode::O_RDONLY) {
            return Err(Errno::EACCES);
        }
        self.opened += 1;
        Ok(FileHandle(self.opened))
    }

    fn read(&mut self, inode: INodeNo, file: FileHandle, offset: usize) -> Result<&[u8]> {
        if offset == 0 || !self.texts.contains_key(&file) {
            let Ok(Node::File { text: Some(text), .. }) = self.node_at(inode) else { return Err(Errno::ENODEV) };
            self.texts.insert(file, text);
        }
        Ok(self.texts[&file].as_bytes().get(offset..).unwrap_or_default())
    }

    fn list(&mut self, inode: INodeNo) -> Result<Vec<Entry>> {
        let folder = self.path(inode);
        self.node(&folder)?;
        let children: Vec<_> = self.tree.children(&folder).map(|(path, node)| (path.clone(), kind(node))).collect();
        let above = self.inode(folder.parent().unwrap_or(&folder));
        let mut entries = vec![
            Entry { inode, kind: FileType::Directory, name: ".".into() },
            Entry { inode: above, kind: FileType::Directory, name: "..".into() },
        ];
        for (path, kind) in children {
            entries.push(Entry { inode: self.inode(&path), kind, name: path.file_name().unwrap_or_default().into() });
        }
        Ok(entries)
    }
}

fn kind(node: &Node) -> FileType {
    match node {
        Node::Folder => FileType::Directory,
        Node::Link(_) => FileType::Symlink,
        Node::File { .. } => FileType::RegularFile,
    }
}

fn failure(error: anyhow::Error) -> Errno {
    eprintln!("gpusim: {error:#}");
    Errno::EIO
}

impl Filesystem for Sysfs {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let mut view = self.view();
        let path = view.path(parent).join(name);
        match view.attributes(&path) {
            Ok(attributes) => reply.entry(&Duration::ZERO, &attributes, Generation(0)),
            Err(error) => reply.error(error),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let mut view = self.view();
        let path = view.path(inode);
        match view.attributes(&path) {
            Ok(attributes) => reply.attr(&Duration::ZERO, &attributes),
            Err(error) => reply.error(error),
        }
    }

    /// Truncation succeeds and does nothing.
    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        _size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        file: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        self.getattr(request, inode, file, reply);
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        match self.view().node_at(inode) {
            Ok(Node::Link(target)) => reply.data(target.as_os_str().as_bytes()),
            other => reply.error(other.err().unwrap_or(Errno::EINVAL)),
        }
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        match self.view().open(inode, flags.acc_mode()) {
            Ok(file) => reply.opened(file, FopenFlags::FOPEN_DIRECT_IO),
            Err(error) => reply.error(error),
        }
    }

    fn create(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        reply.error(Errno::EACCES);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        file: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.view().read(inode, file, offset as usize) {
            Ok(rest) => reply.data(&rest[..rest.len().min(size as usize)]),
            Err(error) => reply.error(error),
        }
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let view = self.view();
        match view.machine.write_sysfs(&view.path(inode), &String::from_utf8_lossy(data)) {
            Ok(Ok(())) => reply.written(data.len() as u32),
            Ok(Err(refusal)) => reply.error(Errno::from_i32(refusal.raw_os_error())),
            Err(error) => reply.error(failure(error)),
        }
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        file: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.view().texts.remove(&file);
        reply.ok();
    }

    fn readdir(&self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let entries = match self.view().list(inode) {
            Ok(entries) => entries,
            Err(error) => return reply.error(error),
        };
        for (next, Entry { inode, kind, name }) in (1..).zip(entries).skip(offset as usize) {
            let is_full = reply.add(inode, next, kind, name);
            if is_full {
                break;
            }
        }
        reply.ok();
    }
}
