//! GPUs, licences and other counted resources, as Slurm writes them: `gpu:a100:4,fpga`.

use banyan_sched::{GPU, Gres};

const MAX_NAME_BYTES: usize = 64;

/// Splits a comma-separated list, trims the items and skips empty ones.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    (list.split(',').map(str::trim)).filter(|item| !item.is_empty())
}

/// Checks the name of a resource, a model, a partition or a switch. It may contain no list separators.
pub fn parse_name(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.@".contains(c);
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.len() <= MAX_NAME_BYTES
        && text.chars().all(is_plain);
    is_name.then(|| text.to_owned()).ok_or_else(|| {
        format!("{text:?} is not a name of up to {MAX_NAME_BYTES} letters, digits and any of _-.@")
    })
}

/// Reads a list of `NAME[:MODEL][:COUNT]`, or `none`.
pub fn parse(list: &str) -> Result<Vec<Gres>, String> {
    if list.trim().eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let parse_item = |item: &str| {
        let parts = Vec::from_iter(item.split(':').map(str::trim));
        let (model, count) = match (&parts[1..], parts.last().and_then(|last| parse_count(last))) {
            ([], _) => (None, 1),
            ([_], Some(count)) => (None, count),
            ([model], None) => (Some(parse_name(model)?), 1),
            ([model, _], Some(count)) => (Some(parse_name(model)?), count),
            _ => {
                return Err(format!(
                    "{item:?} is not NAME[:MODEL][:COUNT], such as gpu:2"
                ));
            }
        };
        let name = parse_name(parts[0])?;
        Ok(Gres { name, model, count })
    };
    split_list(list).map(parse_item).collect()
}

/// Reads a list of `NAME[:COUNT]`.
pub fn parse_licenses(list: &str) -> Result<Vec<Gres>, String> {
    let licenses = parse(list).ok();
    (licenses.filter(|items| items.iter().all(|license| license.model.is_none())))
        .ok_or_else(|| format!("{list:?} is not a list of NAME[:COUNT], such as matlab:2,ansys"))
}

/// Reads `[MODEL:]COUNT`.
pub fn parse_gpus(text: &str) -> Result<Gres, String> {
    let (model, number) = match text.split_once(':') {
        Some((model, number)) => (Some(model), number),
        None => (None, text),
    };
    Ok(Gres {
        name: GPU.to_owned(),
        count: (number.trim().parse())
            .map_err(|_| format!("{text:?} is not one [MODEL:]COUNT, such as 4 or a100:4"))?,
        model: model.map(|model| parse_name(model.trim())).transpose()?,
    })
}

/// Parses a whole number, which may end in K, M, G, T or P for a power of 1024.
fn parse_count(text: &str) -> Option<u64> {
    let suffix = text.chars().next_back()?.to_ascii_lowercase();
    match "kmgtp".find(suffix) {
        Some(power) => {
            (text[..text.len() - 1].parse::<u64>().ok()?).checked_mul(1 << (10 * (power + 1)))
        }
        None => text.parse().ok(),
    }
}

/// Formats `resources` as a list that [`parse`] reads back.
pub fn format(resources: &[Gres]) -> String {
    let format_item = |Gres { name, model, count }: &Gres| match model {
        Some(model) => format!("{name}:{model}:{count}"),
        None => format!("{name}:{count}"),
    };
    Vec::from_iter(resources.iter().map(format_item)).join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn slurms_forms_are_read() {
        for (text, canonical) in [
            ("gpu", "gpu:1"),
            ("gpu:2080ti", "gpu:2080ti:1"),
            ("gpu:a100:4, scratch:2K,", "gpu:a100:4,scratch:2048"),
            ("NONE", ""),
        ] {
            assert_eq!(format(&parse(text).unwrap()), canonical);
        }
        for text in ["gpu:", ":1", "gpu:-1", "gpu:a:b", "a:b:c:1", "a b"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert_eq!(format(&parse_licenses("a@db:2,b").unwrap()), "a@db:2,b:1");
        assert!(parse_licenses("a:two").is_err());
        assert_eq!(format(&[parse_gpus("a100:4").unwrap()]), "gpu:a100:4");
        assert!(parse_gpus("a100").is_err() && parse_gpus("a:1,b:1").is_err());
    }

    proptest! {
        #[test]
        fn what_is_read_reads_back(text in "[a19:,Kpé ]{0,10}|a:9{15,22}[kp]?") {
            if let Ok(read) = parse(&text) {
                prop_assert_eq!(parse(&format(&read)), Ok(read));
            }
        }
    }
}
