//! The types that the libraries' sources define, and what a path in a module refers to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Attribute, Block, DeriveInput, ImplItem, Item, ItemMod, ItemType, Type, UseTree};

/// A path from a crate's name on, as in `["sched", "spec", "JobSpec"]`.
pub type FullPath = Vec<String>;

/// All that is not compiled for tests alone.
#[derive(Default)]
pub struct Source {
    pub types: BTreeMap<FullPath, DeriveInput>,
    pub aliases: BTreeMap<FullPath, ItemType>,
    pub impls: Vec<Impl>,
    modules: BTreeSet<FullPath>,
    /// For each name that a module imports, the path as it is written there.
    imports: BTreeMap<FullPath, Vec<String>>,
    /// Each `use PATH::*`, with its module.
    globs: Vec<(FullPath, Vec<String>)>,
}

/// A trait that is implemented by hand.
pub struct Impl {
    pub module: FullPath,
    pub trait_name: String,
    pub for_type: Vec<String>,
    /// The body of the first function in the `impl`.
    pub body: Block,
}

impl Source {
    /// Reads every crate that other crates of the workspace can depend on.
    pub fn of_workspace(root: &Path) -> Self {
        let mut source = Self::default();
        for line in read(&root.join("Cargo.toml")).lines() {
            let library = line.strip_prefix("banyan-");
            if let Some((name, rest)) = library.and_then(|line| line.split_once(" = { path = \"")) {
                let folder = root.join(rest.split('"').next().unwrap()).join("src");
                let text = read(&folder.join("lib.rs"));
                source.add_module(vec![name.replace('-', "_")], folder, &text);
            }
        }
        source
    }

    /// `folder` has the files of its submodules.
    pub fn add_module(&mut self, module: FullPath, folder: PathBuf, text: &str) {
        let file = text
            .parse()
            .map_err(syn::Error::from)
            .map(without_bodies)
            .and_then(syn::parse2);
        let file = file.unwrap_or_else(|error| panic!("{module:?}: {error}"));
        self.modules.insert(module.clone());
        let mut reader = Reader {
            source: self,
            module,
            folder,
        };
        reader.visit_file(&file);
    }

    /// What `path` means in `module`, or `None` if that is not defined in the workspace.
    pub fn resolve(&self, module: &[String], path: &[String]) -> Option<FullPath> {
        self.follow(module, path, &mut BTreeSet::new())
    }

    /// `tried` has the imports that have been followed, as those of two modules may form a loop.
    fn follow(
        &self,
        module: &[String],
        path: &[String],
        tried: &mut BTreeSet<FullPath>,
    ) -> Option<FullPath> {
        let mut found = module.to_vec();
        for segment in path {
            match segment.as_str() {
                "crate" => found.truncate(1),
                "super" => drop(found.pop()),
                "self" => (),
                name => found = self.member(&found, name, tried)?,
            }
        }
        Some(found)
    }

    fn member(
        &self,
        module: &[String],
        name: &str,
        tried: &mut BTreeSet<FullPath>,
    ) -> Option<FullPath> {
        let own = joined(module, name);
        if self.modules.contains(&own)
            || self.types.contains_key(&own)
            || self.aliases.contains_key(&own)
        {
            return Some(own);
        }
        if let Some(library) = name.strip_prefix("banyan_") {
            return Some(vec![library.into()]);
        }
        if !tried.insert(own.clone()) {
            return None;
        }
        if let Some(path) = self.imports.get(&own) {
            return self.follow(module, path, tried);
        }
        let mut globs = self.globs.iter().filter(|(importer, _)| importer == module);
        globs.find_map(|(_, path)| self.follow(module, &joined(path, name), tried))
    }
}

struct Reader<'a> {
    source: &'a mut Source,
    module: FullPath,
    folder: PathBuf,
}

impl Reader<'_> {
    fn define(&mut self, definition: DeriveInput) {
        let path = joined(&self.module, &definition.ident);
        self.source.types.insert(path, definition);
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let (name, path) = match tree {
            UseTree::Path(step) => return self.import(&joined(prefix, &step.ident), &step.tree),
            UseTree::Group(group) => {
                return (group.items.iter()).for_each(|tree| self.import(prefix, tree));
            }
            UseTree::Glob(_) => {
                return self.source.globs.push((self.module.clone(), prefix.into()));
            }
            UseTree::Name(last) if last.ident == "self" => {
                (prefix.last().unwrap().clone(), prefix.into())
            }
            UseTree::Name(last) => (last.ident.to_string(), joined(prefix, &last.ident)),
            UseTree::Rename(last) => (last.rename.to_string(), joined(prefix, &last.ident)),
        };
        self.source.imports.insert(joined(&self.module, name), path);
    }

    fn enter(&mut self, item: &ItemMod) {
        let module = joined(&self.module, &item.ident);
        let folder = self.folder.join(item.ident.to_string());
        let text = match &item.content {
            Some((_, items)) => String::from_iter(items.iter().map(text_of)),
            None if folder.join("mod.rs").exists() => read(&folder.join("mod.rs")),
            None => read(&folder.with_extension("rs")),
        };
        self.source.add_module(module, folder, &text);
    }

    /// `differing!(Item as Delta { fields } ...)` defines `Delta`, in which each field is optional.
    fn expand_differing(&mut self, arguments: &str) {
        let (_, delta) = arguments.split_once(" as ").unwrap();
        let (delta, _) = delta.split_once('}').unwrap();
        let definition = format!("#[derive(Serialize)] #[serde(default)] struct {delta} }}");
        self.define(syn::parse_str(&definition).unwrap());
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(item) if !is_for_tests(&item.attrs) => self.enter(item),
            Item::Mod(_) => (),
            Item::Struct(item) if !is_for_tests(&item.attrs) => self.define(item.clone().into()),
            Item::Enum(item) if !is_for_tests(&item.attrs) => self.define(item.clone().into()),
            Item::Use(item) => self.import(&[], &item.tree),
            Item::Type(item) => {
                let path = joined(&self.module, &item.ident);
                self.source.aliases.insert(path, item.clone());
            }
            Item::Impl(block) => {
                if let Some((.., implemented, _)) = &block.trait_
                    && let Type::Path(for_type) = &*block.self_ty
                    && let Some(ImplItem::Fn(function)) = block.items.first()
                {
                    self.source.impls.push(Impl {
                        module: self.module.clone(),
                        trait_name: segments(implemented).pop().unwrap(),
                        for_type: segments(&for_type.path),
                        body: function.block.clone(),
                    });
                }
                visit::visit_item(self, item);
            }
            Item::Macro(item) if item.mac.path.is_ident("differing") => {
                self.expand_differing(&item.mac.tokens.to_string());
            }
            Item::Macro(item) => assert!(
                item.ident.as_ref().is_some_and(|name| name == "differing")
                    || !item.mac.tokens.to_string().contains("erialize"),
                "a macro in {} defines types for serde; expand it in {}",
                self.module.join("::"),
                file!()
            ),
            _ => visit::visit_item(self, item),
        }
    }
}

/// Empties the functions that say nothing of a format, as parsing them would take most of the time.
fn without_bodies(tokens: TokenStream) -> TokenStream {
    let (mut kept, mut function) = (Vec::<TokenTree>::new(), None);
    for mut token in tokens {
        match (&token, kept.last()) {
            (TokenTree::Ident(name), Some(TokenTree::Ident(word))) if word == "fn" => {
                function = Some(name.to_string());
            }
            (TokenTree::Punct(mark), _) if mark.as_char() == ';' => function = None,
            (TokenTree::Group(block), _) if block.delimiter() == Delimiter::Brace => {
                let body = match function.take().as_deref() {
                    None => without_bodies(block.stream()),
                    Some("default" | "serialize") => block.stream(),
                    Some(_) if block.to_string().contains("derive") => block.stream(),
                    Some(_) => TokenStream::new(),
                };
                token = Group::new(Delimiter::Brace, body).into();
            }
            _ => (),
        }
        kept.push(token);
    }
    kept.into_iter().collect()
}

pub fn segments(path: &syn::Path) -> Vec<String> {
    let segments = path.segments.iter();
    segments.map(|segment| segment.ident.to_string()).collect()
}

pub fn text_of(syntax: &impl ToTokens) -> String {
    syntax.to_token_stream().to_string()
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    (attributes.iter()).any(|attribute| text_of(&attribute.meta) == "cfg (test)")
}

fn joined(path: &[String], name: impl ToString) -> FullPath {
    [path, &[name.to_string()]].concat()
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}
