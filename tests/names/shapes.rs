//! What serde makes of each type: its names, and the shape under each name.
//!
//! A shape leaves out what does not show in CBOR, such as a `Box` or the kind of a map.

use std::collections::BTreeMap;

use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::{
    Attribute, Data, DeriveInput, Expr, Field, Fields, GenericArgument, Generics, Ident, Meta,
    PathArguments, Stmt, Token, Type,
};

use crate::source::{Source, segments, text_of};

/// The shapes of `TYPE`, `TYPE.FIELD`, `TYPE.VARIANT` and `TYPE.VARIANT.FIELD`.
pub type Names = BTreeMap<String, String>;

/// Options of serde that change nothing about what is written, or about what old data means.
const HARMLESS: [&str; 6] = [
    "alias",
    "borrow",
    "bound",
    "deny_unknown_fields",
    "expecting",
    "remote",
];

pub fn list(source: &Source) -> Names {
    let mut names = Names::new();
    for (path, definition) in &source.types {
        let by_hand = |trait_name: &str| {
            source.impls.iter().find(|block| {
                block.trait_name == trait_name
                    && source.resolve(&block.module, &block.for_type).as_ref() == Some(path)
            })
        };
        let is_derived = definition.attrs.iter().any(|attribute| {
            attribute.path().is_ident("derive") && text_of(attribute).contains("erialize")
        });
        if is_derived {
            let default = by_hand("Default").and_then(|block| match block.body.stmts.last()? {
                Stmt::Expr(value, None) => Some(value),
                _ => None,
            });
            let scope = Scope::new(source, path, &definition.generics, |index| {
                format!("${index}")
            });
            let mut lister = Lister {
                scope,
                default,
                common: Options::default(),
                names: &mut names,
            };
            lister.add_type(path.join("::"), definition);
        } else if let Some(block) = by_hand("Serialize") {
            let code = text_of(&block.body).replace(' ', "");
            names.insert(path.join("::"), format!("written by {code}"));
        }
    }
    names
}

/// What `#[serde(...)]` says.
#[derive(Clone, Default)]
struct Options(BTreeMap<String, String>);

impl Options {
    fn of(attributes: &[Attribute]) -> Self {
        let lists = (attributes.iter()).filter(|attribute| attribute.path().is_ident("serde"));
        let options = lists.flat_map(|list| {
            (list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)).unwrap()
        });
        let pairs = options.map(|option| {
            let value = match &option {
                Meta::Path(_) => String::new(),
                Meta::List(list) => list.tokens.to_string(),
                Meta::NameValue(pair) => text_of(&pair.value).replace('"', ""),
            };
            // A function may move to another module.
            let value = value.rsplit("::").next().unwrap().to_owned();
            (text_of(option.path()), value)
        });
        Self((pairs.filter(|(name, _)| !HARMLESS.contains(&name.as_str()))).collect())
    }

    /// What `#[serde_with::apply(_ => ...)]` gives every field.
    fn applied(attributes: &[Attribute]) -> Self {
        let apply = (attributes.iter())
            .find(|attribute| segments(attribute.path()) == ["serde_with", "apply"]);
        let attributes = apply.map(|apply| {
            let parsed = apply.parse_args_with(|input: syn::parse::ParseStream| {
                input.parse::<Token![_]>()?;
                input.parse::<Token![=>]>()?;
                Attribute::parse_outer(input)
            });
            parsed.expect("only `_ => ...` is understood in serde_with::apply")
        });
        Self::of(&attributes.unwrap_or_default())
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    fn name(&mut self, ident: &Ident, is_snake_case: bool) -> String {
        let mut name = String::new();
        for letter in ident.unraw().to_string().chars() {
            if is_snake_case && letter.is_uppercase() {
                name.extend((!name.is_empty()).then_some('_'));
                name.push(letter.to_ascii_lowercase());
            } else {
                name.push(letter);
            }
        }
        self.0.remove("rename").unwrap_or(name)
    }

    fn after(&self, shape: String) -> String {
        self.0.iter().fold(shape, |shape, (name, value)| {
            format!("{shape}; {name} {value}").trim_end().into()
        })
    }
}

/// Adds the names of one type.
struct Lister<'a> {
    scope: Scope<'a>,
    /// The value of an `impl Default`. A field that is left out has it, so it is part of the format.
    default: Option<&'a Expr>,
    /// What all fields have.
    common: Options,
    names: &'a mut Names,
}

impl Lister<'_> {
    fn add_type(&mut self, name: String, definition: &DeriveInput) {
        let mut options = Options::of(&definition.attrs);
        self.common = Options::applied(&definition.attrs);
        self.common.0.extend(options.0.remove_entry("default"));
        let is_snake_case = (options.0.get("rename_all")).is_some_and(|case| case == "snake_case");
        if is_snake_case {
            options.0.remove("rename_all");
        }
        let mut shape = match &definition.data {
            _ if options.has("into") => "converted".into(),
            Data::Struct(data) if options.0.remove("transparent").is_some() => {
                self.tuple(&data.fields)
            }
            Data::Struct(data) => self.add_fields(&name, &data.fields),
            Data::Enum(data) => {
                for variant in &data.variants {
                    let mut options = Options::of(&variant.attrs);
                    let name = format!("{name}.{}", options.name(&variant.ident, is_snake_case));
                    if (variant.attrs.iter()).any(|attribute| attribute.path().is_ident("default"))
                    {
                        options.0.insert("the default".into(), String::new());
                    }
                    if !options.has("skip") {
                        let shape = self.add_fields(&name, &variant.fields);
                        self.names.insert(name, options.after(shape));
                    }
                }
                "enum".into()
            }
            Data::Union(_) => unreachable!("serde takes no union"),
        };
        if let Some(value) = self.default.filter(|_| shape != "struct") {
            shape += &format!("; by default {}", text_of(value).replace(' ', ""));
        }
        self.names.insert(name, options.after(shape));
    }

    /// Gives the shape of their owner.
    fn add_fields(&mut self, owner: &str, fields: &Fields) -> String {
        match fields {
            Fields::Unit => return "unit".into(),
            Fields::Unnamed(_) => return self.tuple(fields),
            Fields::Named(_) => (),
        }
        for (field, mut options) in self.written(fields) {
            let ident = field.ident.as_ref().unwrap();
            let name = format!("{owner}.{}", options.name(ident, false));
            if let Some(Expr::Struct(whole)) = self.default
                && let Some(part) =
                    (whole.fields.iter()).find(|part| *ident == text_of(&part.member))
            {
                let value = text_of(&part.expr).replace(' ', "");
                options.0.insert("by default".into(), value);
            }
            let shape = options.after(self.scope.shape(&field.ty));
            self.names.insert(name, shape);
        }
        "struct".into()
    }

    fn tuple(&self, fields: &Fields) -> String {
        let fields = self.written(fields).into_iter();
        let shapes = fields.map(|(field, options)| options.after(self.scope.shape(&field.ty)));
        format!("({})", Vec::from_iter(shapes).join(", "))
    }

    fn written<'f>(&self, fields: &'f Fields) -> Vec<(&'f Field, Options)> {
        let with_options = fields.iter().map(|field| {
            let mut options = self.common.clone();
            options.0.extend(Options::of(&field.attrs).0);
            (field, options)
        });
        (with_options.filter(|(_, options)| !options.has("skip"))).collect()
    }
}

/// Where a type is written.
struct Scope<'a> {
    source: &'a Source,
    module: &'a [String],
    /// The shapes of `Self` and of the type parameters.
    parameters: BTreeMap<String, String>,
}

impl<'a> Scope<'a> {
    /// The scope inside the definition at `path`.
    fn new(
        source: &'a Source,
        path: &'a [String],
        generics: &Generics,
        argument: impl Fn(usize) -> String,
    ) -> Self {
        let parameters = generics.type_params().enumerate();
        let parameters = parameters.map(|(index, name)| (name.ident.to_string(), argument(index)));
        Self {
            source,
            module: &path[..path.len() - 1],
            parameters: parameters
                .chain([("Self".into(), path.join("::"))])
                .collect(),
        }
    }

    fn shape(&self, written: &Type) -> String {
        match written {
            Type::Path(named) => self.shape_of_path(&named.path),
            Type::Reference(reference) => self.shape(&reference.elem),
            Type::Slice(slice) => format!("[{}]", self.shape(&slice.elem)),
            Type::Array(array) => {
                let length = text_of(&array.len).replace(' ', "");
                format!("[{}; {length}]", self.shape(&array.elem))
            }
            Type::Tuple(tuple) => {
                let shapes = Vec::from_iter(tuple.elems.iter().map(|part| self.shape(part)));
                format!("({})", shapes.join(", "))
            }
            other => text_of(other),
        }
    }

    fn shape_of_path(&self, path: &syn::Path) -> String {
        if let Some(shape) = self.parameters.get(&text_of(path)) {
            return shape.clone();
        }
        let last = path.segments.last().unwrap();
        let mut arguments = Vec::new();
        if let PathArguments::AngleBracketed(given) = &last.arguments {
            for argument in &given.args {
                if let GenericArgument::Type(argument) = argument {
                    arguments.push(self.shape(argument));
                }
            }
        }
        let Some(own) = self.source.resolve(self.module, &segments(path)) else {
            return foreign_shape(&last.ident.to_string(), &arguments);
        };
        if let Some(alias) = self.source.aliases.get(&own) {
            let argument = |index: usize| arguments[index].clone();
            return Scope::new(self.source, &own, &alias.generics, argument).shape(&alias.ty);
        }
        let inside = Scope::new(self.source, &own, &Generics::default(), |_| unreachable!());
        let omitted = (self.source.types[&own].generics.type_params()).skip(arguments.len());
        let omitted = Vec::from_iter(omitted.map(|parameter| inside.shape(default_of(parameter))));
        generic(&own.join("::"), &[arguments, omitted].concat())
    }
}

fn default_of(parameter: &syn::TypeParam) -> &Type {
    let (_, default) = parameter.default.as_ref().expect("the source compiles");
    default
}

fn foreign_shape(name: &str, arguments: &[String]) -> String {
    match (name, arguments) {
        ("Arc" | "Box" | "Cow" | "Rc", [inner]) => inner.clone(),
        ("Option", [inner]) => format!("{inner}?"),
        ("BTreeSet" | "HashSet" | "OrdSet" | "Vec" | "VecDeque" | "Vector", [item]) => {
            format!("[{item}]")
        }
        ("BTreeMap" | "HashMap" | "OrdMap", [key, value]) => format!("{{{key}: {value}}}"),
        ("String" | "str", []) => "text".into(),
        ("BString" | "ByteBuf" | "Bytes", []) => "bytes".into(),
        _ => generic(name, arguments),
    }
}

fn generic(name: &str, arguments: &[String]) -> String {
    match arguments {
        [] => name.into(),
        _ => format!("{name}<{}>", arguments.join(", ")),
    }
}
