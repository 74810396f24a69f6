//! GPUs, from what their kernel drivers show. No vendor's library is loaded.

use super::{Machine, field};

const AMD: &str = "sys/class/kfd/kfd/topology/nodes";

pub struct Gpus {
    /// As the runtime's variable names them.
    pub names: Vec<String>,
    /// If all have the same.
    pub model: Option<String>,
    pub is_rocm: bool,
    pub is_cuda: bool,
}

impl Machine<'_> {
    /// NVIDIA's if there are any, and else AMD's.
    pub(super) fn gpus(&self) -> Gpus {
        let mut models = Vec::from_iter(self.nvidia().into_iter().map(|card| card.model));
        let (mut variable, mut is_rocm) = ("CUDA_VISIBLE_DEVICES", false);
        let is_cuda = !models.is_empty();
        if !is_cuda {
            (models, variable) = (self.amd(), "ROCR_VISIBLE_DEVICES");
            is_rocm = !models.is_empty();
        }
        let names = match (self.variable)(variable) {
            Some(list) => visible(&list, models.len()),
            None if let Some(devices) = self.mig_devices() => {
                let names;
                (names, models) = devices.into_iter().unzip();
                names
            }
            None => (0..models.len()).map(|index| index.to_string()).collect(),
        };
        // Runtimes may number unlike GPUs in another order than the kernel.
        models.dedup();
        let is_known = models.len() == 1 && !names.is_empty();
        let model = models.pop().filter(|model| is_known && !model.is_empty());
        Gpus {
            names,
            model,
            is_rocm,
            is_cuda,
        }
    }

    /// The model of each, as its instruction set: `gfx90a`. The processors are listed there too.
    fn amd(&self) -> Vec<String> {
        let model = |node| {
            let properties = self.read(format!("{AMD}/{node}/properties"));
            let number = |label| field(&properties, label)?.parse::<u32>().ok();
            number("simd_count ").filter(|&count| count > 0)?;
            let device = format!("dev/dri/renderD{}", number("drm_render_minor ")?);
            let target = number("gfx_target_version ").filter(|&it| it > 0);
            let name = |it: u32| format!("gfx{}{}{:x}", it / 10_000, it / 100 % 100, it % 100);
            (self.root.join(device).exists()).then(|| target.map(name).unwrap_or_default())
        };
        self.list(AMD).into_iter().filter_map(model).collect()
    }
}

/// The devices that a runtime would take from such a list: those before the first invalid entry.
fn visible(list: &str, count: usize) -> Vec<String> {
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
