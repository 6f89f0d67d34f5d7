//! A tree of folders, attributes and relative links, in memory.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::Control;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Folder,
    Link(PathBuf),
    /// It can be read if it has a text, and written if it has a control.
    File {
        text: Option<String>,
        control: Option<Control>,
    },
}

/// Nodes by their path from the top, which is the empty path.
#[derive(Debug, Default)]
pub struct Tree(BTreeMap<PathBuf, Node>);

impl Tree {
    /// Links are not followed.
    pub fn get(&self, path: &Path) -> Option<&Node> {
        self.0.get(path)
    }

    pub fn children<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Node)> {
        let below = self.0.range(folder.to_owned()..).take_while(move |(path, _)| path.starts_with(folder));
        below.filter(move |(path, _)| path.parent() == Some(folder))
    }

    /// Every node, each folder before its contents.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = (&PathBuf, &Node)> {
        self.0.iter()
    }

    pub(super) fn folder(&mut self, path: impl AsRef<Path>) {
        if !self.0.contains_key(path.as_ref()) {
            self.insert(path.as_ref(), Node::Folder);
        }
    }

    /// Adds an attribute that can only be read.
    pub(super) fn show(&mut self, path: impl AsRef<Path>, value: impl Display) {
        self.insert(path.as_ref(), Node::File { text: Some(format!("{value}\n")), control: None });
    }

    /// Adds an attribute that can only be written.
    pub(super) fn store(&mut self, path: impl AsRef<Path>, control: Control) {
        self.insert(path.as_ref(), Node::File { text: None, control: Some(control) });
    }

    /// Adds an attribute that can be read and written.
    pub(super) fn setting(&mut self, path: impl AsRef<Path>, value: impl Display, control: Control) {
        self.insert(path.as_ref(), Node::File { text: Some(format!("{value}\n")), control: Some(control) });
    }

    /// As in sysfs, the link always ends in its target's name, even when that is a folder above it.
    pub(super) fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        let path = path.as_ref();
        let target = target.as_ref();
        let from = path.parent().unwrap_or(path);
        let to = target.parent().unwrap_or(target);
        let shared = from.iter().zip(to).take_while(|(left, right)| left == right).count();
        let up = from.iter().skip(shared).map(|_| "..".as_ref());
        self.insert(path, Node::Link(up.chain(target.iter().skip(shared)).collect()));
    }

    fn insert(&mut self, path: &Path, node: Node) {
        if let Some(parent) = path.parent() {
            self.folder(parent);
        }
        self.0.insert(path.to_owned(), node);
    }
}
