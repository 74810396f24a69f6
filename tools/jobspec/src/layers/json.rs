//! Reading options from the keys of a JSON object, for `--from` and the submit hook.

use clap::{Arg, Args};
use serde_json::{Map, Value};

use super::{Layer, OptionParser};
use crate::values;

impl<T: Args> OptionParser<T> {
    /// Converts `object` to a layer. `other_keys` are keys that the caller handles and has removed; they are
    /// used only to suggest a spelling for an unknown key.
    pub fn layer_from_json(
        &self,
        object: &Map<String, Value>,
        other_keys: &[&str],
    ) -> Result<Layer, String> {
        let mut layer = Layer::default();
        for (key, value) in object {
            let arg = match key.as_str() {
                "name" => self.option("job-name"),
                "command" => self.options().find(|arg| arg.is_positional()),
                _ => self.option(&key.replace('_', "-")),
            };
            let arg = arg.ok_or_else(|| self.unknown_key(key, other_keys))?;
            self.set_from_json(&mut layer, arg, value)
                .map_err(|error| format!("bad value for {key:?}: {error}"))?;
        }
        Ok(layer)
    }

    fn set_from_json(&self, layer: &mut Layer, arg: &Arg, value: &Value) -> Result<(), String> {
        let arity = arg.get_num_args();
        let may_be_bare = arity.is_some_and(|range| range.min_values() == 0);
        match value {
            Value::Null => layer.unset(arg),
            _ if arg.is_positional() => layer.set(arg, command_words(value)?),
            Value::Bool(is_on) if may_be_bare => self.set_flag(layer, arg, *is_on),
            Value::Bool(_) => return Err("it must be a string or a number".into()),
            _ if !arg.get_action().takes_values() => {
                self.set_flag(layer, arg, values::parse_bool(&scalar_text(value)?)?)
            }
            Value::Array(items) => layer.set(arg, [texts(items)?.join(",")]),
            _ => layer.set(arg, [scalar_text(value)?]),
        }
        Ok(())
    }

    fn unknown_key(&self, key: &str, other_keys: &[&str]) -> String {
        let longs = self.options().filter_map(Arg::get_long);
        let keys = Vec::from_iter(longs.map(|long| long.replace('-', "_")));
        let keys = keys.iter().map(String::as_str).chain(["name", "command"]);
        values::unknown_key(key, keys.chain(other_keys.iter().copied()))
    }
}

/// Reads the value of `command`, which must be a non-empty list of words.
pub fn command_words(value: &Value) -> Result<Vec<String>, String> {
    match value {
        Value::Array(words) if !words.is_empty() => texts(words),
        _ => {
            Err(r#"it must be a list such as ["sleep", "1"]; "wrap" takes a line of shell"#.into())
        }
    }
}

/// Converts a JSON scalar to the text that would be typed on a command line.
pub fn scalar_text(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(flag) => Ok(flag.to_string()),
        // Drop a trailing ".0", which spreadsheets and data frames add to whole numbers.
        Value::Number(number) => Ok(number.to_string().trim_end_matches(".0").to_owned()),
        _ => Err("it must be a string or a number".into()),
    }
}

fn texts(items: &[Value]) -> Result<Vec<String>, String> {
    let texts = items.iter().map(scalar_text).collect::<Result<_, _>>();
    texts.map_err(|_| "a list holds only strings and numbers".into())
}
