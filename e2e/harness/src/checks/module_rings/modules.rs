//! Reads a crate's modules from its source, with the paths that each of them names. Test modules are left out.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, Macro, Meta, UseTree};

/// The segments of a path. Unless it is said to be as written, it starts at the crate's root.
pub type ItemPath = Vec<String>;

/// A longer chain of re-exports is taken to go round in a circle.
const MOST_RE_EXPORTS: usize = 16;

/// What one module names, outside of its child modules. The paths are as written.
#[derive(Default)]
struct Module {
    /// Those of its `use` declarations, and those in its code that start with `crate` or `super`.
    paths: Vec<ItemPath>,
    /// What each name from a `use` declaration stands for.
    imports: BTreeMap<String, ItemPath>,
}

impl Module {
    fn add_import(&mut self, name: String, path: ItemPath) {
        self.paths.push(path.clone());
        self.imports.insert(name, path);
    }

    /// `prefix` is the part of the declaration that leads to `tree`.
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let path_to = |name: String| {
            if name == "self" && !prefix.is_empty() { prefix.to_vec() } else { [prefix, &[name]].concat() }
        };
        match tree {
            UseTree::Path(step) => self.add_use(&path_to(step.ident.to_string()), &step.tree),
            UseTree::Name(leaf) => {
                let path = path_to(leaf.ident.to_string());
                self.add_import(path.last().cloned().unwrap_or_default(), path);
            }
            UseTree::Rename(leaf) => self.add_import(leaf.rename.to_string(), path_to(leaf.ident.to_string())),
            UseTree::Glob(_) => self.paths.push(path_to("*".into())),
            UseTree::Group(group) => {
                for branch in &group.items {
                    self.add_use(prefix, branch);
                }
            }
        }
    }

    /// A path that starts otherwise leads into a child module, or through an import that is counted already.
    fn add_path_in_code(&mut self, path: ItemPath) {
        if path.first().is_some_and(|start| start == "crate" || start == "super") {
            self.paths.push(path);
        }
    }

    /// A macro's arguments need not be Rust, so any words that are joined by `::` count as a path.
    fn add_paths_in_tokens(&mut self, tokens: TokenStream) {
        let mut path = ItemPath::new();
        let mut colons = 0;
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(word) if colons == 2 => path.push(word.to_string()),
                TokenTree::Ident(word) => {
                    self.add_path_in_code(path);
                    path = vec![word.to_string()];
                }
                other => {
                    self.add_path_in_code(path);
                    path = ItemPath::new();
                    if let TokenTree::Group(group) = other {
                        self.add_paths_in_tokens(group.stream());
                    }
                }
            }
            colons = 0;
        }
        self.add_path_in_code(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, declaration: &ItemUse) {
        self.add_use(&[], &declaration.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path_in_code(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &Macro) {
        self.add_paths_in_tokens(call.tokens.clone());
        visit::visit_macro(self, call);
    }
}

/// Whether it is `#[cfg(test)]` or `#[cfg(all(test, ..))]`.
fn is_for_tests_only(attribute: &Attribute) -> bool {
    let Meta::List(list) = &attribute.meta else { return false };
    let condition = list.tokens.to_string().replace(' ', "");
    list.path.is_ident("cfg") && (condition == "test" || condition.starts_with("all(test,"))
}

fn parse(file: &Path) -> Result<Vec<Item>> {
    let source = fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
    Ok(syn::parse_file(&source).with_context(|| format!("parsing {}", file.display()))?.items)
}

/// The items of a module, from between its braces or from its file. `folder` is where its own children's files are.
fn items_of(declaration: ItemMod, folder: &Path) -> Result<Vec<Item>> {
    if let Some((_, items)) = declaration.content {
        return Ok(items);
    }
    let inside = folder.join("mod.rs");
    if inside.exists() { parse(&inside) } else { parse(&folder.with_extension("rs")) }
}

/// All modules of a crate, by their paths. That of the root is empty.
pub struct Modules(BTreeMap<ItemPath, Module>);

impl Modules {
    /// `root` is a file such as `src/lib.rs`.
    pub fn read(root: &Path) -> Result<Modules> {
        let folder = root.parent().with_context(|| format!("{} is in no folder", root.display()))?;
        let mut modules = Modules(BTreeMap::new());
        modules.add(ItemPath::new(), parse(root)?, folder)?;
        Ok(modules)
    }

    /// Adds a module and its children, whose files are in `folder`.
    fn add(&mut self, path: ItemPath, items: Vec<Item>, folder: &Path) -> Result<()> {
        for item in items {
            match item {
                Item::Mod(child) if child.attrs.iter().any(is_for_tests_only) => {}
                Item::Mod(child) => {
                    let name = child.ident.to_string();
                    let child_folder = folder.join(&name);
                    let child_path = [path.as_slice(), &[name]].concat();
                    self.add(child_path, items_of(child, &child_folder)?, &child_folder)?;
                }
                other => self.0.entry(path.clone()).or_default().visit_item(&other),
            }
        }
        self.0.entry(path).or_default();
        Ok(())
    }

    /// A path that is written in `module`, from the crate's root. `None` if it starts with the name of anything but a
    /// child module, such as that of another crate.
    fn resolve(&self, module: &[String], written: &[String]) -> Option<ItemPath> {
        let start = written.first()?;
        let is_child = self.0.contains_key(&[module, &written[..1]].concat());
        if !is_child && !["crate", "self", "super"].contains(&start.as_str()) {
            return None;
        }
        let mut path = module.to_vec();
        for segment in written {
            match segment.as_str() {
                "crate" => path.clear(),
                "self" => {}
                "super" => {
                    path.pop();
                }
                _ => path.push(segment.clone()),
            }
        }
        Some(path)
    }

    /// Each module, with each item of the crate that it names.
    pub fn references(&self) -> Vec<(&ItemPath, ItemPath)> {
        let mut references = Vec::new();
        for (path, module) in &self.0 {
            for written in &module.paths {
                if let Some(item) = self.resolve(path, written) {
                    references.push((path, item));
                }
            }
        }
        references
    }

    /// Splits a path after the last of its modules.
    fn split<'a>(&self, item: &'a [String]) -> (&'a [String], &'a [String]) {
        let depth = (1..=item.len()).take_while(|&length| self.0.contains_key(&item[..length])).count();
        item.split_at(depth)
    }

    /// What a path stands for, if it goes through an import from this crate.
    fn follow_import(&self, item: &[String]) -> Option<ItemPath> {
        let (module, inside) = self.split(item);
        let (name, rest) = inside.split_first()?;
        let imported = self.resolve(module, self.0.get(module)?.imports.get(name)?)?;
        Some([imported.as_slice(), rest].concat())
    }

    /// The module that defines an item, after any re-exports.
    pub fn home_of(&self, item: &[String]) -> ItemPath {
        let mut item = item.to_vec();
        for _ in 0..MOST_RE_EXPORTS {
            let Some(original) = self.follow_import(&item) else { break };
            item = original;
        }
        let (module, _) = self.split(&item);
        module.to_vec()
    }
}
