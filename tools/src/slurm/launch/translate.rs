//! Translating Slurm's options into layers of native options.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use banyan_jobspec::{CommandLine, Layer, OptionParser};
use clap::Args;

use super::table::{Row, Treatment};
use super::{Program, errors, variables};
use crate::failure::{Failure, Outcome};
use crate::slurm::getopt::Arguments;
use crate::slurm::{CLUSTER_NAME, clusters};

/// An option's long name and its value, as `getopt` returns them.
pub type Given = (&'static str, Option<OsString>);

/// The options that a program handles itself, with the value of highest precedence.
#[derive(Default)]
pub struct OwnOptions(BTreeMap<&'static str, OsString>);

impl OwnOptions {
    /// Whether the option was given.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The option's value, which is empty for a flag.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(name).map(OsString::as_os_str)
    }

    /// The value of `-M`, unless it lets the instance itself take the job.
    pub fn child(&self) -> Option<String> {
        let list = self.get("clusters")?.to_string_lossy();
        (list.split(',').all(clusters::is_child)).then(|| list.into_owned())
    }
}

/// Translates the options of one program into the native options `T`. Give it the sources of options in the
/// order of rising precedence.
pub struct Translator<T> {
    program: Program,
    is_step: bool,
    /// The parser of the native options.
    pub parser: OptionParser<T>,
    /// The options so far that have no native counterpart.
    pub own: OwnOptions,
    /// The typed options of each component of a heterogeneous job after the first.
    later_typed: Vec<Layer>,
    /// The other options of those components.
    later_defaults: Vec<Layer>,
}

impl<T: Args> Translator<T> {
    /// `is_step` says whether the options are for a step of an existing job.
    pub fn new(program: Program, is_step: bool) -> Self {
        Self {
            program,
            is_step,
            parser: OptionParser::default(),
            own: OwnOptions::default(),
            later_typed: Vec::new(),
            later_defaults: Vec::new(),
        }
    }

    /// Translates the options of one source. `location` begins the message of an error.
    pub fn layer(&mut self, options: Vec<Given>, location: &str) -> Outcome<Layer> {
        let mut layer = Layer::default();
        for (name, value) in options {
            (self.add(&mut layer, name, value))
                .map_err(|message| errors::invalid(format!("{location}{message}")))?;
        }
        Ok(layer)
    }

    /// Puts the options of the program's environment variables on top of `lower`.
    pub fn with_variables(&mut self, mut lower: Layer) -> Outcome<Layer> {
        for setting in variables::read(self.program, self.is_step) {
            let location = format!("in the variable {}: ", setting.variable);
            let mut layer = self.layer(vec![(setting.option, setting.value)], &location)?;
            layer.set_source_variable(&setting.variable);
            lower = self.parser.merge(lower, layer);
        }
        Ok(lower)
    }

    /// Translates the components of a heterogeneous job after the first, from the command line and from a
    /// script's `directives`.
    pub fn add_components(&mut self, typed: Vec<Arguments>, mut directives: Vec<Layer>) -> Outcome {
        directives.resize_with(directives.len().max(typed.len()), Layer::default);
        for mut layer in directives {
            if !super::has_foreign_variables() {
                layer = self.with_variables(layer)?;
            }
            self.later_defaults.push(layer);
        }
        for arguments in typed {
            let layer = self.layer(arguments.options, "")?;
            self.later_typed.push(layer);
        }
        Ok(())
    }

    /// Completes the translation. `typed` has the options of the command line, and `defaults` all others.
    pub fn finish(
        self,
        mut typed: Layer,
        mut defaults: Layer,
        command: &[OsString],
    ) -> Outcome<(CommandLine<T>, OwnOptions)> {
        let Self {
            parser,
            own,
            mut later_typed,
            mut later_defaults,
            program,
            ..
        } = self;
        let problem = match own.child() {
            Some(list) if list.contains(',') => Some((list, "only one child")),
            Some(name) if !matches!(program, Program::Sbatch) => {
                Some((name, "use sbatch for a child"))
            }
            _ => None,
        };
        if let Some((list, advice)) = problem {
            return Err(Failure::new(format!(
                "'{list}' is an invalid entry for --cluster; name {CLUSTER_NAME}, or {advice}"
            )));
        }
        let later = later_typed.iter_mut().chain(&mut later_defaults);
        for layer in [&mut typed, &mut defaults].into_iter().chain(later) {
            let counts = layer.text("nodes").filter(|_| own.has("use-min-nodes"));
            let min = counts.and_then(|text| Some(text.split_once(['-', ','])?.0.to_owned()));
            if let Some((nodes, min)) = parser.arg("nodes").zip(min) {
                layer.set(nodes, [min]);
            }
        }
        if let Some(operands) = parser.arg("command").filter(|_| !command.is_empty()) {
            typed.set(operands, command);
        }
        let mut command_line = CommandLine::from_layers(parser, typed, defaults);
        later_typed
            .into_iter()
            .for_each(|layer| command_line.add_component(layer));
        later_defaults
            .into_iter()
            .for_each(|layer| command_line.add_base_component(layer));
        Ok((command_line, own))
    }

    fn add(
        &mut self,
        layer: &mut Layer,
        name: &'static str,
        value: Option<OsString>,
    ) -> Result<(), String> {
        let text = value.as_deref().unwrap_or_default().to_string_lossy();
        let Some(&Row(.., treatment)) = self.program.row(name) else {
            return Err(format!("unrecognized option '--{name}'"));
        };
        match treatment {
            Treatment::Alias(other) => self.add(layer, other, value),
            Treatment::JobOnly if self.is_step => Ok(()),
            Treatment::Native | Treatment::JobOnly => self.add_native(layer, name, value),
            Treatment::Own(_) if name.starts_with("tres-") => {
                let options = expand_tres(name, &text)?.into_iter();
                options
                    .map(|(name, value)| (name, Some(value.into())))
                    .try_for_each(|(name, value)| self.add_native(layer, name, value))
            }
            Treatment::Own(_) => {
                self.own.0.insert(name, value.unwrap_or_default());
                Ok(())
            }
            Treatment::NoEffect => Ok(()),
            Treatment::Only(values) if values.contains(&&*text.to_ascii_lowercase()) => Ok(()),
            Treatment::Only(_) => Err(unsupported_value(name, &text)),
            // As in Slurm, an empty value is no request.
            Treatment::Refused(_) if value.is_some() && text.is_empty() => Ok(()),
            Treatment::Refused(reason) => Err(format!("--{name} is not supported: {reason}")),
        }
    }

    fn add_native(
        &self,
        layer: &mut Layer,
        name: &str,
        value: Option<OsString>,
    ) -> Result<(), String> {
        let arg = (self.parser.option(name)).ok_or(format!("--{name} is not supported"))?;
        let text = value.as_deref().unwrap_or_default().to_string_lossy();
        let value = match (name, &*text.to_ascii_lowercase()) {
            ("exclusive", "allocation" | "exclusive") | ("no-kill", "set") => None,
            ("kill-on-bad-exit", number) if number.parse().is_ok_and(|n: u32| n > 1) => None,
            // A job's variables abbreviate these values.
            ("open-mode", "a") => Some("append".into()),
            ("open-mode", "t") => Some("truncate".into()),
            ("distribution", "plane") if let Ok(size) = std::env::var("SLURM_DIST_PLANESIZE") => {
                Some(format!("plane={size}").into())
            }
            _ => value.clone(),
        };
        match value {
            None => self.parser.set_flag(layer, arg, true),
            Some(value) if arg.get_action().takes_values() => layer.set(arg, [value]),
            Some(_) => return Err(unsupported_value(name, &text)),
        }
        Ok(())
    }
}

fn unsupported_value(name: &str, value: &str) -> String {
    match value {
        "" => format!("--{name} is not supported"),
        _ => format!("--{name}={value} is not supported"),
    }
}

/// The native options that the value of `--tres-bind` or `--tres-per-task` stands for.
fn expand_tres(name: &str, list: &str) -> Result<Vec<(&'static str, String)>, String> {
    let is_binding = name == "tres-bind";
    let expand = |item: &str| {
        let gpu = (item.strip_prefix("gres/gpu")).or_else(|| item.strip_prefix("gres:gpu"));
        let (option, rest) = match (gpu, is_binding) {
            (Some(rest), true) => return Some(("gpu-bind", rest.strip_prefix(':')?.to_owned())),
            (Some(rest), false) => ("gpus-per-task", rest),
            (None, true) => return None,
            (None, false) => ("cpus-per-task", item.strip_prefix("cpu")?),
        };
        Some((option, rest.strip_prefix([':', '='])?.replace('=', ":")))
    };
    (list.split_terminator(if is_binding { '+' } else { ',' }))
        .map(|item| expand(item).ok_or_else(|| unsupported_value(name, item)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cpus_and_gpus_are_trackable_resources() {
        let expand = |name, list| format!("{:?}", expand_tres(name, list).unwrap());
        assert_eq!(
            expand("tres-per-task", "cpu=4,gres/gpu:a100=2"),
            r#"[("cpus-per-task", "4"), ("gpus-per-task", "a100:2")]"#
        );
        assert_eq!(
            expand("tres-bind", "gres/gpu:verbose,map:0,1"),
            r#"[("gpu-bind", "verbose,map:0,1")]"#
        );
        for (name, list) in [
            ("tres-per-task", "license/a=1"),
            ("tres-per-task", "gres/gpux=1"),
            ("tres-bind", "gres/gpu:none+gres/nic:closest"),
        ] {
            assert!(expand_tres(name, list).is_err(), "{list}");
        }
    }
}
