//! Formats sizes and amounts of resources as Slurm's commands print them.

use std::sync::OnceLock;

use banyan_sched::{BillingWeights, JobSize, ResourceKind};

use crate::failure::{Failure, Outcome};

/// The units of sizes, from KiB on.
const UNITS: [&str; 5] = ["K", "M", "G", "T", "P"];

/// In which unit sizes are printed.
#[derive(Clone, Copy)]
enum Units {
    /// The largest in which the size is a whole number or a half.
    Largest,
    /// The one in which Slurm keeps the size.
    Original,
    /// This one of [`UNITS`].
    Fixed(usize),
}

static CHOSEN_UNITS: OnceLock<Units> = OnceLock::new();

/// Applies `--units` and `--noconvert` to all sizes that this process prints.
pub fn set_units(unit: Option<&str>, keeps_original: bool) -> Outcome {
    let units = match unit {
        Some(unit) => {
            let letter = unit.get(..1).unwrap_or_default();
            let index = UNITS
                .iter()
                .position(|known| known.eq_ignore_ascii_case(letter));
            Units::Fixed(index.ok_or_else(|| {
                Failure::new(format!(
                    "Invalid unit type '{unit}'. Possible options are 'KMGTP'"
                ))
            })?)
        }
        None if keeps_original => Units::Original,
        None => Units::Largest,
    };
    CHOSEN_UNITS.get_or_init(|| units);
    Ok(())
}

/// Formats a size that Slurm keeps in KiB.
pub fn kibibytes(count: u64) -> String {
    size(count, 0, *CHOSEN_UNITS.get().unwrap_or(&Units::Largest))
}

/// Formats a size that Slurm keeps in MiB.
pub fn mebibytes(count: u64) -> String {
    size(count, 1, *CHOSEN_UNITS.get().unwrap_or(&Units::Largest))
}

fn size(count: u64, mut unit: usize, units: Units) -> String {
    let mut number = count as f64;
    match units {
        _ if count == 0 => return "0".into(),
        Units::Original => {}
        Units::Fixed(wanted) => {
            (number, unit) = (number * 1024_f64.powi(unit as i32 - wanted as i32), wanted)
        }
        Units::Largest => {
            while number >= 1024.0 && number % 512.0 == 0.0 && unit + 1 < UNITS.len() {
                (number, unit) = (number / 1024.0, unit + 1);
            }
        }
    }
    let decimals = if number.fract() == 0.0 { 0 } else { 2 };
    format!("{number:.decimals$}{}", UNITS[unit])
}

/// Amounts of what Slurm calls trackable resources. Those that are 0 are not printed.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Tres {
    pub cpus: u64,
    pub memory_mib: u64,
    pub nodes: u64,
    pub billing: u64,
    pub gpus: u64,
}

impl Tres {
    /// The same amounts, with the billing that a partition's `weights` give them.
    pub fn billed(self, weights: &BillingWeights) -> Self {
        let mut size = JobSize::default();
        size.total[ResourceKind::Cpus] = self.cpus;
        size.total[ResourceKind::Memory] = self.memory_mib;
        size.total[ResourceKind::Gpus] = self.gpus;
        let billing =
            weights.bill(size).total[ResourceKind::Billing] / ResourceKind::Billing.scale();
        Self { billing, ..self }
    }

    fn items(self) -> Vec<String> {
        let memory = (self.memory_mib > 0).then(|| format!("mem={}", mebibytes(self.memory_mib)));
        let item = |name, count| (count > 0).then(|| format!("{name}={count}"));
        let items = [
            item("cpu", self.cpus),
            memory,
            item("node", self.nodes),
            item("billing", self.billing),
            item("gres/gpu", self.gpus),
        ];
        items.into_iter().flatten().collect()
    }

    /// The list as `squeue` and `scontrol` print it.
    pub fn list(self) -> String {
        self.items().join(",")
    }

    /// The list as `sacct` prints it, sorted by name.
    pub fn sorted_list(self) -> String {
        let mut items = self.items();
        items.sort();
        items.join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_converted_only_if_it_stays_exact() {
        let texts = [0, 1500, 1536, 2048, 3 << 20].map(|count| size(count, 1, Units::Largest));
        assert_eq!(texts, ["0", "1500M", "1.50G", "2G", "3T"]);
        assert_eq!(size(2048, 1, Units::Original), "2048M");
        assert_eq!(size(100, 1, Units::Fixed(2)), "0.10G");
        assert_eq!(size(2, 1, Units::Fixed(0)), "2048K");
    }
}
