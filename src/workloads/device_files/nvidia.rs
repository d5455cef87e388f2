//! What there is to know about NVIDIA's GPUs beyond their plugin's reply, which by default names no file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::numbers::{NVIDIA_CTL, NVIDIA_MODESET};
use crate::plugins::devices::physical_id;
use crate::workloads::jobs::DeviceNumber;

const GPUS: &str = "/proc/driver/nvidia/gpus";
/// The directory of the files that open a MIG device.
pub const MIG_FILES: &str = "/dev/nvidia-caps";
/// Every user of a GPU needs these.
const CONTROL_FILES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-modeset", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

/// By this variable, an image or a plugin asks NVIDIA's container runtime for GPUs and for the driver's libraries.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// The devices in the CDI spec of NVIDIA's toolkit that give what its runtime gives for this value of [`VISIBLE_DEVICES`].
pub fn cdi_names(visible_devices: &str) -> Vec<String> {
    let gpus = visible_devices.split(',').filter(|gpu| !matches!(*gpu, "" | "void" | "none"));
    gpus.map(|gpu| format!("nvidia.com/gpu={gpu}")).collect()
}

/// The name by which CUDA knows the GPU or MIG device behind an ID, if it is one of those.
pub fn uuid_of(id: &str) -> Option<&str> {
    let device = physical_id(id);
    // Drivers before R470 name a MIG device `MIG-GPU-UUID/N/N`.
    let rest = ["MIG-GPU-", "MIG-", "GPU-"].iter().find_map(|prefix| device.strip_prefix(prefix))?;
    let uuid = rest.split('/').next()?;
    uuid::Uuid::try_parse(uuid).is_ok().then_some(device)
}

pub fn is_shared_file(path: &Path) -> bool {
    CONTROL_FILES.iter().any(|file| path == Path::new(file))
}

/// The numbers of the control files. Two are listed even before their files exist, because a filter that denies the
/// GPUs' major number would deny them too.
pub fn control_devices() -> impl Iterator<Item = DeviceNumber> {
    let fixed =
        [NVIDIA_CTL, NVIDIA_MODESET].map(|(major, minor)| DeviceNumber { is_block: false, major, minor });
    CONTROL_FILES.iter().filter_map(|file| DeviceNumber::at(file.as_ref())).chain(fixed)
}

pub fn is_gpu_file(path: &Path) -> bool {
    path.to_str()
        .and_then(|path| path.strip_prefix("/dev/nvidia"))
        .is_some_and(|minor| minor.parse::<u8>().is_ok())
}

/// The device file of each GPU that the kernel's driver knows, by its UUID.
pub fn gpu_files() -> BTreeMap<String, PathBuf> {
    let gpus = fs::read_dir(GPUS).into_iter().flatten().flatten();
    gpus.filter_map(|gpu| parse(&fs::read_to_string(gpu.path().join("information")).ok()?)).collect()
}

/// The files that a holder of these IDs needs.
pub fn files_for<'a>(ids: impl Iterator<Item = &'a String>) -> Vec<PathBuf> {
    let uuids: BTreeSet<_> = ids.filter_map(|id| uuid_of(id)).collect();
    if uuids.is_empty() {
        return Vec::new();
    }
    let mut gpus = gpu_files();
    gpus.retain(|uuid, _| uuids.contains(uuid.as_str()));
    // Give the control files only with a GPU's own file. Alone, they would be taken for the device itself, and
    // would conflict with the holders of other GPUs.
    let control_files = CONTROL_FILES.iter().filter(|_| !gpus.is_empty()).map(PathBuf::from);
    control_files.chain(gpus.values().cloned()).collect()
}

fn parse(information: &str) -> Option<(String, PathBuf)> {
    let field = |name| information.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let minor: u8 = field("Device Minor:")?.parse().ok()?;
    Some((uuid_of(field("GPU UUID:")?)?.to_owned(), format!("/dev/nvidia{minor}").into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{gap, mangled, seeded};

    const UUID: &str = "8932f937-d72c-4106-c12f-20bd9faed9f6";

    #[test]
    fn cuda_gets_the_physical_device() {
        let cases = [
            ("GPU-U", Some("GPU-U")),
            ("GPU-U::12", Some("GPU-U")),
            ("MIG-U", Some("MIG-U")),
            ("MIG-U::0", Some("MIG-U")),
            ("MIG-GPU-U/1/0", Some("MIG-GPU-U/1/0")),
            ("GPU-0", None),
            ("U", None),
            ("3", None),
        ];
        let spelled_out = |text: &str| text.replace("-U", &format!("-{UUID}"));
        for (id, want) in cases {
            assert_eq!(uuid_of(&spelled_out(id)), want.map(spelled_out).as_deref(), "{id}");
        }
    }

    #[test]
    fn the_driver_says_which_file_a_gpu_is() {
        let information =
            |uuid: &str| format!("Model: \t\t A100\nGPU UUID: \t GPU-{uuid}\nDevice Minor: \t 3\n");
        assert_eq!(parse(&information(UUID)), Some((format!("GPU-{UUID}"), "/dev/nvidia3".into())));
        assert_eq!(parse(&information("????????-????-????-????-????????????")), None);
    }

    const INFORMATION: &str = "Model: \t\t A100\nIRQ:   \t\t 97\nGPU UUID: \t GPU-8932f937-d72c-4106-c12f-20bd9faed9f6\n\
        Bus Location: \t 0000:07:00.0\nDevice Minor: \t 3\nGPU Excluded:\t No\n";

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn the_lines_may_have_any_order_and_spacing(
            lines in Just(Vec::from_iter(INFORMATION.lines())).prop_shuffle(),
            gap in gap(),
            minor in 0..255u8,
        ) {
            let information = lines.join("\n").replace("\t 3", &format!("\t {minor}")).replace(" \t ", &gap);
            prop_assert_eq!(parse(&information), Some((format!("GPU-{UUID}"), format!("/dev/nvidia{minor}").into())));
        }

        #[test]
        fn a_mangled_text_gives_a_gpus_own_file_or_nothing(bytes in mangled(INFORMATION)) {
            let information = String::from_utf8_lossy(&bytes);
            if let Some((uuid, file)) = parse(&information) {
                prop_assert!(information.contains(&uuid) && uuid_of(&uuid) == Some(&uuid));
                prop_assert!(is_gpu_file(&file), "{file:?}");
            }
        }
    }
}
