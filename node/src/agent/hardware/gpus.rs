//! Detects GPUs from the files of their kernel drivers. No vendor's library is loaded.

use std::collections::BTreeMap;

use super::{Machine, field};

const AMD: &str = "sys/class/kfd/kfd/topology/nodes";

pub struct Gpus {
    /// Each GPU's name in `CUDA_VISIBLE_DEVICES` or `ROCR_VISIBLE_DEVICES`.
    pub names: Vec<String>,
    /// The hardware threads that are near each GPU, by name.
    pub cpus: BTreeMap<String, Vec<u32>>,
    /// The model, if all GPUs have the same one.
    pub model: Option<String>,
    pub is_rocm: bool,
    pub is_cuda: bool,
}

impl Machine<'_> {
    /// The NVIDIA GPUs if there are any, and otherwise the AMD GPUs.
    pub(super) fn gpus(&self) -> Gpus {
        let mut models = Vec::from_iter(self.nvidia_cards().into_iter().map(|card| card.model));
        let is_cuda = !models.is_empty();
        let mut variable = "CUDA_VISIBLE_DEVICES";
        let mut amd_devices: Vec<String> = Vec::new();
        if !is_cuda {
            (models, amd_devices) = self.amd_cards().into_iter().unzip();
            variable = "ROCR_VISIBLE_DEVICES";
        }
        let is_rocm = !is_cuda && !models.is_empty();
        let names = match (self.env_var)(variable) {
            Some(list) => parse_visible_devices(&list, models.len()),
            None if let Some(devices) = self.mig_devices() => {
                let names;
                (names, models) = devices.into_iter().unzip();
                names
            }
            None => (0..models.len()).map(|index| index.to_string()).collect(),
        };
        // A GPU runtime such as CUDA may number GPUs of different models in another order than the kernel
        // does. So a model is reported only if all GPUs have the same one.
        models.dedup();
        let is_known = models.len() == 1 && !names.is_empty();
        let model = models.pop().filter(|model| is_known && !model.is_empty());
        let with_cpus = |name: &String| {
            let device = match is_cuda {
                true => self.nvidia_device(name)?,
                false => amd_devices.get(name.parse::<usize>().ok()?)?.clone(),
            };
            Some((name.clone(), self.cpus_near(&device)))
        };
        Gpus {
            cpus: names.iter().filter_map(with_cpus).collect(),
            names,
            model,
            is_rocm,
            is_cuda,
        }
    }

    /// The model of each AMD GPU, named by its instruction set, such as `gfx90a`, and its directory in
    /// sysfs. The driver lists CPUs too, and those have no SIMD units.
    fn amd_cards(&self) -> Vec<(String, String)> {
        let model = |node| {
            let properties = self.read(format!("{AMD}/{node}/properties"));
            let number = |label| field(&properties, label)?.parse::<u32>().ok();
            number("simd_count ").filter(|&count| count > 0)?;
            let device = format!("renderD{}", number("drm_render_minor ")?);
            let target = number("gfx_target_version ").filter(|&version| version > 0);
            let name = |version: u32| {
                let (major, minor, stepping) =
                    (version / 10_000, version / 100 % 100, version % 100);
                format!("gfx{major}{minor}{stepping:x}")
            };
            let directory = format!("sys/class/drm/{device}/device");
            (self.base_dir.join("dev/dri").join(device).exists())
                .then(|| (target.map(name).unwrap_or_default(), directory))
        };
        self.list(AMD).into_iter().filter_map(model).collect()
    }
}

/// The devices that a GPU runtime would take from a `*_VISIBLE_DEVICES` list: those before the first invalid
/// or repeated entry.
fn parse_visible_devices(list: &str, count: usize) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for name in list.split(',').map(str::trim) {
        let is_uuid = count > 0 && (name.starts_with("GPU-") || name.starts_with("MIG-"));
        let is_index = name.parse().is_ok_and(|index: usize| index < count);
        if !(is_uuid || is_index) || names.iter().any(|earlier| earlier == name) {
            break;
        }
        names.push(name.to_owned());
    }
    names
}
