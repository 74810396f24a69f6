//! Detects NVIDIA cards, their device files, and the MIG instances (Multi-Instance GPU) into which cards are
//! divided.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::{Machine, field};

const CARDS: &str = "proc/driver/nvidia/gpus";
const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";
/// Limits the wait for `nvidia-modprobe`, so that a hung GPU driver does not keep the node from starting.
const MODPROBE_TIMEOUT: Duration = Duration::from_secs(60);
const MODPROBE_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Default)]
pub(super) struct Card {
    /// The minor number of the device file, as in `/dev/nvidia0`.
    minor: String,
    uuid: Option<String>,
    /// The PCI address, such as `0000:07:00.0`.
    address: String,
    /// Empty if it is unknown.
    pub model: String,
}

impl Machine<'_> {
    /// Loads the kernel driver and creates its device files, which after a boot may not exist until a program
    /// first uses a GPU. Like CUDA, this runs `nvidia-modprobe`. That program creates no files for the cards
    /// that a container hides.
    pub(super) fn prepare_nvidia(&self) {
        if (self.env_var)("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty()) {
            return;
        }
        if self.known_cards().is_empty() {
            modprobe(&[]);
        }
        let mut cards = self.known_cards();
        let device = |card: &Card| self.base_dir.join(format!("dev/nvidia{}", card.minor));
        cards.retain(|card| !device(card).exists());
        if cards.is_empty() {
            return;
        }
        let arguments = cards.iter().flat_map(|card| ["-c", &card.minor]);
        modprobe(&Vec::from_iter(arguments));
        if self.nvidia_cards().is_empty() {
            tracing::warn!(
                "the NVIDIA cards have no files in /dev, so no job gets them; install nvidia-modprobe"
            );
        }
    }

    /// The cards that have a device file. A container sees all the host's cards in `/proc`, but only its own
    /// in `/dev`.
    pub(super) fn nvidia_cards(&self) -> Vec<Card> {
        let (cards, devices) = (self.known_cards(), self.list("dev"));
        let minors = devices
            .iter()
            .filter_map(|name| name.strip_prefix("nvidia"))
            .filter(|minor| minor.parse::<u32>().is_ok());
        // A device file can outlive its card, so it counts only if `/proc` lists that card or lists no cards
        // at all.
        let card = |minor| match cards.is_empty() {
            true => Some(Card::default()),
            false => cards.iter().find(|card| card.minor == minor).cloned(),
        };
        minors.filter_map(card).collect()
    }

    /// The directory in sysfs of the card with this name: an index in PCI order, or a name that has the
    /// card's UUID.
    pub(super) fn nvidia_device(&self, name: &str) -> Option<String> {
        let mut cards = self.nvidia_cards();
        cards.sort_by(|a, b| a.address.cmp(&b.address));
        let has_uuid = |card: &&Card| card.uuid.as_ref().is_some_and(|uuid| name.contains(uuid));
        let card = match name.parse::<usize>() {
            Ok(index) => cards.get(index),
            Err(_) => cards.iter().find(has_uuid),
        };
        Some(format!("sys/bus/pci/devices/{}", card?.address))
    }

    /// If MIG divides any card, returns the name and model of each compute instance and of each whole card.
    /// The names are UUIDs, because an index would reach only a card's first instance.
    pub(super) fn mig_devices(&self) -> Option<Vec<(String, String)>> {
        let (mut devices, mut is_divided) = (Vec::new(), false);
        for Card {
            minor, uuid, model, ..
        } in self.nvidia_cards()
        {
            let (uuid, folder) = (uuid?, format!("{CAPABILITIES}/gpu{minor}/mig"));
            let ids = |folder: &str, prefix: &str| {
                let id = |name: String| name.strip_prefix(prefix)?.parse::<u32>().ok();
                Vec::from_iter(self.list(folder).into_iter().filter_map(id))
            };
            let gpu_instances = ids(&folder, "gi");
            for gpu in &gpu_instances {
                for compute in ids(&format!("{folder}/gi{gpu}"), "ci") {
                    let name = format!("MIG-{uuid}/{gpu}/{compute}");
                    devices.push((name, format!("{model}-mig")));
                }
            }
            match gpu_instances.is_empty() {
                true => devices.push((uuid, model)),
                false => is_divided = true,
            }
        }
        is_divided.then_some(devices)
    }

    /// The cards that the kernel driver lists in `/proc`.
    fn known_cards(&self) -> Vec<Card> {
        let card = |address: String| {
            let text = self.read(format!("{CARDS}/{address}/information"));
            // Until a card is first used, its UUID is question marks.
            let uuid = field(&text, "GPU UUID:").filter(|uuid| !uuid.contains('?'));
            Some(Card {
                minor: field(&text, "Device Minor:")?.into(),
                uuid: uuid.map(str::to_owned),
                model: gres_model_name(field(&text, "Model:").unwrap_or_default()),
                address,
            })
        };
        self.list(CARDS).into_iter().filter_map(card).collect()
    }
}

/// Runs `nvidia-modprobe` and ignores failure. Most nodes lack the program, and the caller sees the result
/// in `/proc` and `/dev`.
fn modprobe(arguments: &[&str]) {
    let mut command = Command::new("nvidia-modprobe");
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let (Ok(mut child), start) = (command.spawn(), Instant::now()) else {
        return;
    };
    while matches!(child.try_wait(), Ok(None)) {
        if start.elapsed() > MODPROBE_TIMEOUT {
            tracing::warn!("nvidia-modprobe has not ended, so GPUs may be missing");
            let _ = child.kill();
            return;
        }
        std::thread::sleep(MODPROBE_POLL_INTERVAL);
    }
}

/// Turns `NVIDIA A100-SXM4-40GB` into `a100-sxm4-40gb`, a name that `--gres` accepts.
fn gres_model_name(model: &str) -> String {
    let model = model.trim_start_matches("NVIDIA ").to_ascii_lowercase();
    model.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}
