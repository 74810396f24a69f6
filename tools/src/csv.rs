//! Reports as comma-separated values (RFC 4180), for spreadsheets.

use serde::Serialize;
use serde_json::Value;

use crate::console;
use crate::failure::Outcome;

/// Prints a header and one line for each row. A row is an object of the command's JSON output, and `columns`
/// are some of its keys, separated by spaces. The column `a.b` is the key `b` of the object under the key `a`.
pub fn print(columns: &str, rows: impl IntoIterator<Item = impl Serialize>) -> Outcome {
    console::print(render(columns, rows)?)
}

fn render(columns: &str, rows: impl IntoIterator<Item = impl Serialize>) -> Outcome<String> {
    let columns = Vec::from_iter(columns.split_whitespace());
    let mut text = columns.join(",") + "\n";
    for row in rows {
        let row = serde_json::to_value(row)?;
        let value_in = |column: &str| column.split('.').fold(&row, |value, key| &value[key]);
        let fields = columns.iter().map(|column| field(value_in(column)));
        text += &Vec::from_iter(fields).join(",");
        text.push('\n');
    }
    Ok(text)
}

/// One field. Control characters are escaped as in tables, so a row is always one line.
fn field(value: &Value) -> String {
    let mut text = console::escape(&plain_text(value));
    // A spreadsheet would run such text as a formula, even within quotes.
    if !value.is_number() && text.trim_start().starts_with(['=', '+', '-', '@']) {
        text.insert(0, '\'');
    }
    match text.contains([',', ';', '"']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    }
}

/// A list becomes `a,b`, and an object `key=a,other=b`.
fn plain_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain_text)).join(","),
        Value::Object(entries) => {
            let entry = |(key, value)| format!("{key}={}", plain_text(value));
            Vec::from_iter(entries.iter().map(entry)).join(",")
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_never_becomes_a_formula_or_another_field() {
        let texts = ["=1+1", "+1", "-1", " @a", "\t=a", "\r\n=a", "a,\"b\""];
        let expected = [
            "'=1+1",
            "'+1",
            "'-1",
            "' @a",
            r"\t=a",
            r"\r\n=a",
            r#""a,""b""""#,
        ];
        assert_eq!(texts.map(|text| field(&json!(text))), expected);
    }

    #[test]
    fn columns_choose_the_values_and_numbers_stay_numbers() {
        let row = json!({"n": -1, "list": ["=a", "b"], "limits": {"cpus": 4}, "none": null});
        assert_eq!(
            render("none n list limits limits.cpus", [row]).unwrap(),
            "none,n,list,limits,limits.cpus\n,-1,\"'=a,b\",cpus=4,4\n"
        );
    }
}
