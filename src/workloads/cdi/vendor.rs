//! The CDI specs of other programs. A spec cannot refer to a device in another spec, so we copy that device's
//! edits.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::spelling::respelled;
use super::{DeviceNode, Edits, FILE_PREFIX};
use crate::base::error::Invalid;
use crate::base::files::{is_shortage, read_at_most, unless_short};
use crate::base::text::clipped;
use crate::base::yaml;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_FILES_IN_A_DIR: usize = 4096;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Spec {
    #[serde(default, rename = "cdiVersion")]
    _version: IgnoredAny,
    #[serde(default, rename = "annotations")]
    _annotations: IgnoredAny,
    kind: String,
    devices: Vec<Device>,
    container_edits: Option<Edits>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

struct SpecFile {
    path: PathBuf,
    /// Changes whenever the file does.
    stamp: u64,
    spec: Result<Spec, Invalid>,
}

#[derive(Clone, Copy)]
enum Definition {
    At { file: usize, device: usize },
    Twice { files: [usize; 2] },
}

/// What the spec directories held at one moment.
#[derive(Default)]
pub struct Catalog {
    /// Equal for catalogs of the same files.
    pub stamp: u64,
    /// When these files were first seen. Unset for a catalog of nothing.
    pub read: Option<Instant>,
    files: Vec<Arc<SpecFile>>,
    names: HashMap<String, Definition>,
    /// A directory that may have more specs than were read.
    full_dir: Option<PathBuf>,
}

impl Catalog {
    pub fn read(dirs: &[PathBuf]) -> io::Result<Arc<Self>> {
        Arc::<Self>::default().refreshed(dirs)
    }

    /// Reads the files that have changed since this catalog was made. A later directory overrides an earlier
    /// one. Only a shortage fails the call, because a shortage must not be remembered as a fault of a file.
    pub fn refreshed(self: &Arc<Self>, dirs: &[PathBuf]) -> io::Result<Arc<Self>> {
        let read = Some(Instant::now());
        let lists = dirs.iter().map(|dir| list(dir)).collect::<io::Result<Vec<_>>>()?;
        let full_dir =
            lists.iter().position(|list| list.len() == MAX_FILES_IN_A_DIR).map(|it| dirs[it].clone());
        let found = lists.concat();
        let stamp = hash(&found);
        if stamp == self.stamp {
            return Ok(self.clone());
        }
        let known: HashMap<_, _> = self.files.iter().map(|file| ((&file.path, file.stamp), file)).collect();
        let load = |(path, stamp): (PathBuf, u64)| match known.get(&(&path, stamp)) {
            Some(&file) => Ok(file.clone()),
            None => {
                let spec = match File::open(&path).and_then(|file| read_at_most(file, MAX_FILE_BYTES)) {
                    Err(cause) if is_shortage(&cause) => return Err(cause),
                    bytes => parse(bytes).map_err(|cause| Invalid(clipped(&cause.to_string()))),
                };
                Ok(Arc::new(SpecFile { path, stamp, spec }))
            }
        };
        let files = found.into_iter().map(load).collect::<io::Result<Vec<_>>>()?;
        Ok(Arc::new(Self { stamp, read, names: index(&files), files, full_dir }))
    }

    /// Returns the edits of these devices, and a reason for each device that cannot be found.
    pub fn resolve(&self, names: &[impl AsRef<str>]) -> (Edits, Vec<String>) {
        let mut edits = Edits::default();
        let mut failures = Vec::new();
        let mut names_seen = HashSet::new();
        let mut files_seen = HashSet::new();
        for name in names.iter().map(AsRef::as_ref).filter(|name| names_seen.insert(*name)) {
            match self.names.get(name) {
                Some(&Definition::At { file, device }) => {
                    let Ok(spec) = &self.files[file].spec else { continue };
                    if files_seen.insert(file) {
                        edits.append(spec.container_edits.clone().unwrap_or_default());
                    }
                    edits.append(spec.devices[device].container_edits.clone());
                }
                Some(Definition::Twice { files }) => {
                    let [first, second] = files.map(|file| self.files[file].path.display());
                    failures
                        .push(format!("both {first} and {second} define the CDI device {name}; remove one"));
                }
                None => failures.push(format!("no spec defines the CDI device {name}; {}", self.advice())),
            }
        }
        (edits, failures)
    }

    /// The kind and the name of every device, with the nodes that are its own.
    pub fn device_nodes(&self) -> impl Iterator<Item = (&str, &str, &[DeviceNode])> {
        self.files.iter().flat_map(|file| &file.spec).flat_map(|spec| {
            spec.devices
                .iter()
                .map(|device| (&*spec.kind, &*device.name, &*device.container_edits.device_nodes))
        })
    }

    fn advice(&self) -> String {
        if let Some(dir) = &self.full_dir {
            return format!(
                "only {MAX_FILES_IN_A_DIR} specs in {} are read, so delete unused ones",
                dir.display()
            );
        }
        match self.files.iter().find_map(|file| Some((&file.path, file.spec.as_ref().err()?))) {
            Some((path, cause)) => format!("if {} should, mend it: {cause}", path.display()),
            None => {
                "have its vendor's tool write one, as *.json or *.yaml, or name its directory with --vendor-cdi-dir".to_owned()
            }
        }
    }
}

fn list(dir: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    let entries = unless_short(fs::read_dir(dir))?.into_iter().flatten().flatten();
    let foreign =
        entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(FILE_PREFIX.as_bytes()));
    let stamped = foreign.filter_map(|entry| {
        let path = entry.path();
        if !path.extension().is_some_and(|extension| extension == "json" || extension == "yaml") {
            return None;
        }
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        Some((path, hash(&(file.ino(), file.len(), file.ctime(), file.ctime_nsec()))))
    });
    let mut files: Vec<_> = stamped.take(MAX_FILES_IN_A_DIR).collect();
    files.sort();
    Ok(files)
}

fn parse(bytes: io::Result<Vec<u8>>) -> Result<Spec> {
    // Runtimes read both kinds of file as YAML 1.1, in which a mode such as 0666 is octal.
    let documents = yaml::documents(&bytes?).map_err(anyhow::Error::msg)?;
    let spec = documents.into_iter().next().context("it is empty")?;
    Ok(serde_path_to_error::deserialize(respelled(spec))?)
}

fn index(files: &[Arc<SpecFile>]) -> HashMap<String, Definition> {
    let mut names = HashMap::new();
    for (file, SpecFile { path, spec, .. }) in files.iter().map(Arc::as_ref).enumerate() {
        let Ok(spec) = spec else { continue };
        for (device, Device { name, .. }) in spec.devices.iter().enumerate() {
            let name = format!("{}={name}", spec.kind);
            let definition = match names.get(&name) {
                Some(&(Definition::At { file: other, .. } | Definition::Twice { files: [other, _] }))
                    if files[other].path.parent() == path.parent() =>
                {
                    Definition::Twice { files: [other, file] }
                }
                _ => Definition::At { file, device },
            };
            names.insert(name, definition);
        }
    }
    names
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled_values;

    #[test]
    fn a_full_directory_is_named_when_a_device_is_missing() {
        let dir = tempfile::tempdir().unwrap();
        let first = dir.path().join("first.json");
        fs::write(&first, r#"{"kind": "a.com/gpu", "devices": []}"#).unwrap();
        let reason = || Catalog::read(&[dir.path().to_owned()]).unwrap().resolve(&["a.com/gpu=0"]).1.concat();
        assert!(reason().contains("have its vendor's tool write one"));
        for number in 0..MAX_FILES_IN_A_DIR {
            fs::hard_link(&first, dir.path().join(format!("{number}.json"))).unwrap();
        }
        assert!(reason().contains("only 4096 specs"));
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(300))]

        #[test]
        fn a_spec_of_any_shape_is_refused_or_its_edits_survive_in_ours(spec in mangled_values(
            "{cdiVersion: 0.7.0, KIND: a.com/gpu, devices: [{name: 0, containeredits: {
                env: [A=1, A=2], additionalGids: [0, 44], intelRdt: {closID: 1},
                deviceNodes: [{path: /dev/a, hostPath: /dev/a, type: c, major: 1, fileMode: 0666}],
                mounts: [{hostPath: /b, containerPath: /c, options: [ro]}],
                hooks: [{hookName: createContainer, path: /d, args: [d, 1, true], timeout: 3}]}}]}",
        )) {
            let as_json = parse(Ok(spec.to_string().into()));
            let as_yaml = parse(Ok(yaml::text_of(&spec).unwrap().into()));
            let edits_of = |spec: Result<Spec>| Vec::from_iter(spec.into_iter().flat_map(|it| it.devices).map(|it| it.container_edits));
            let all_edits = edits_of(as_json);
            prop_assert_eq!(&all_edits, &edits_of(as_yaml));
            for mut edits in all_edits {
                edits.simplify();
                let mut again: Edits = serde_json::from_str(&serde_json::to_string(&edits)?)?;
                again.simplify();
                prop_assert_eq!(again, edits);
            }
        }
    }
}
