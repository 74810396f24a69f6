//! NVIDIA's cards, their device files, and the parts that MIG divides them into.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::{Machine, field};

const CARDS: &str = "proc/driver/nvidia/gpus";
const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";
/// A driver that hangs must not keep the node's other hardware from jobs.
const MODPROBE_TIMEOUT: Duration = Duration::from_secs(60);
const MODPROBE_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Default)]
pub(super) struct Card {
    minor: String,
    uuid: Option<String>,
    /// Empty if it is unknown.
    pub model: String,
}

impl Machine<'_> {
    /// After a boot, the driver and its device files may not exist until a program first uses a GPU.
    /// CUDA then runs `nvidia-modprobe`, and so does this. Where a container hides cards, that makes no
    /// file for them.
    pub(super) fn prepare_nvidia(&self) {
        if (self.variable)("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty()) {
            return;
        }
        if self.known_cards().is_empty() {
            modprobe(&[]);
        }
        let mut cards = self.known_cards();
        cards.retain(|card| !self.root.join(format!("dev/nvidia{}", card.minor)).exists());
        if cards.is_empty() {
            return;
        }
        modprobe(&Vec::from_iter(
            cards.iter().flat_map(|card| ["-c", &card.minor]),
        ));
        if self.nvidia().is_empty() {
            tracing::warn!(
                "the NVIDIA cards have no files in /dev, so no job gets them; install nvidia-modprobe"
            );
        }
    }

    /// A container sees the whole host's cards in `/proc`, but only its own in `/dev`.
    pub(super) fn nvidia(&self) -> Vec<Card> {
        let (cards, devices) = (self.known_cards(), self.list("dev"));
        let minors = (devices
            .iter()
            .filter_map(|name| name.strip_prefix("nvidia")))
        .filter(|minor| minor.parse::<u32>().is_ok());
        // Device files can outlive their card.
        let card = |minor| match cards.is_empty() {
            true => Some(Card::default()),
            false => cards.iter().find(|card| card.minor == minor).cloned(),
        };
        minors.filter_map(card).collect()
    }

    /// If MIG divides any card: the name and model of each compute instance, and of each whole card.
    /// An index would reach only a card's first instance.
    pub(super) fn mig_devices(&self) -> Option<Vec<(String, String)>> {
        let (mut devices, mut is_divided) = (Vec::new(), false);
        for Card { minor, uuid, model } in self.nvidia() {
            let (uuid, folder) = (uuid?, format!("{CAPABILITIES}/gpu{minor}/mig"));
            let ids = |folder: &str, prefix: &str| {
                let names = self.list(folder).into_iter();
                Vec::from_iter(
                    names.filter_map(|name| name.strip_prefix(prefix)?.parse::<u32>().ok()),
                )
            };
            let gpu_instances = ids(&folder, "gi");
            for gpu in &gpu_instances {
                for compute in ids(&format!("{folder}/gi{gpu}"), "ci") {
                    devices.push((
                        format!("MIG-{uuid}/{gpu}/{compute}"),
                        format!("{model}-mig"),
                    ));
                }
            }
            match gpu_instances.is_empty() {
                true => devices.push((uuid, model)),
                false => is_divided = true,
            }
        }
        is_divided.then_some(devices)
    }

    fn known_cards(&self) -> Vec<Card> {
        let card = |address| {
            let text = self.read(format!("{CARDS}/{address}/information"));
            // Until a card is first used, its UUID is question marks.
            let uuid = field(&text, "GPU UUID:").filter(|uuid| !uuid.contains('?'));
            Some(Card {
                minor: field(&text, "Device Minor:")?.into(),
                uuid: uuid.map(str::to_owned),
                model: word(field(&text, "Model:").unwrap_or_default()),
            })
        };
        self.list(CARDS).into_iter().filter_map(card).collect()
    }
}

/// Most nodes lack the program, and what it has achieved shows in `/proc` and `/dev`.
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

/// `NVIDIA A100-SXM4-40GB` as `a100-sxm4-40gb`, which a `--gres` can name.
fn word(model: &str) -> String {
    let model = model.trim_start_matches("NVIDIA ").to_ascii_lowercase();
    model.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}
