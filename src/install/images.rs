//! Pulls the images of a plan, and pins each by its ID. So a restart needs no registry, and going back to an earlier
//! revision works even if its tag has moved.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::plan::{Container, Pod, PullPolicy};
use super::podman::podman;
use super::program::{output_of, spawn, wait_for};
use super::record::{Instance, Revision};
use super::session::News;
use super::text::Facts;
use crate::base::threads::Cancel;
use crate::kube::json::text;
use crate::kube::{items, new_uid};
use crate::workloads::cdi::Catalog;
use crate::workloads::device_files::nvidia::{self, VISIBLE_DEVICES};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub id: String,
    /// Its own `USER`.
    pub user: String,
    /// Its own value of [`VISIBLE_DEVICES`].
    pub nvidia_devices: String,
    /// Whether a CDI spec had those GPUs at the install. If so, its containers do not start without them.
    pub gets_nvidia_driver: bool,
    /// The working directories of its containers that it does not have.
    pub lacking_dirs: BTreeSet<PathBuf>,
}

impl Image {
    /// The CDI devices that give the container what NVIDIA's runtime gives it in a cluster.
    pub fn nvidia_cdi_names(&self, container: &Container) -> Vec<String> {
        let own = container.env.get(VISIBLE_DEVICES).map(|value| value.shown(&Facts::new()));
        nvidia::cdi_names(own.as_ref().unwrap_or(&self.nvidia_devices))
    }
}

/// Gives each of the revision's pods its images, and a UID.
pub fn gather(revision: &mut Revision, report: &dyn Fn(News), cancel: &Cancel) -> Result<()> {
    output_of(&mut podman(&["--version"]))?;
    let catalog = Catalog::read(&revision.vendor_cdi_dirs).context("cannot read the CDI specs")?;
    let mut obtained = BTreeMap::<_, Image>::new();
    for pod in &revision.plan.pods {
        let mut images = BTreeMap::new();
        for container in &pod.containers {
            let name = &container.image;
            if !obtained.contains_key(name) {
                obtained.insert(name, obtain(pod, container, report, cancel)?);
            }
            let image = images.entry(name.clone()).or_insert_with(|| obtained[name].clone());
            check_user(container, image)?;
            image.gets_nvidia_driver |= finds_nvidia_driver(container, image, &catalog, report);
            if let Some(dir) = container.working_dir.as_ref().filter(|dir| !has_path(image, dir)) {
                image.lacking_dirs.insert(dir.clone());
            }
        }
        revision.instances.insert(pod.name.clone(), Instance { uid: new_uid(), images });
    }
    Ok(())
}

/// Returns whether the container asks for NVIDIA's driver, and a spec has it.
fn finds_nvidia_driver(
    container: &Container,
    image: &Image,
    catalog: &Catalog,
    report: &dyn Fn(News),
) -> bool {
    let gpus = image.nvidia_cdi_names(container);
    let (_, failures) = catalog.resolve(&gpus);
    if let Some(failure) = failures.first() {
        report(News::Warning(format!(
            "the container {} runs without NVIDIA's driver ({failure}); install the NVIDIA Container Toolkit, \
             run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, and install again",
            container.name
        )));
    }
    !gpus.is_empty() && failures.is_empty()
}

fn has_path(image: &Image, path: &Path) -> bool {
    let look = |root: &str| -> io::Result<()> {
        // A link in the image leads to another place in the image, and never to this machine's files.
        openat2(
            File::open(root)?,
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::IN_ROOT,
        )?;
        Ok(())
    };
    let Ok(root) = output_of(&mut podman(&["image", "mount", &image.id])) else { return false };
    let is_there = look(&root).is_ok();
    let _ = output_of(&mut podman(&["image", "unmount", &image.id]));
    is_there
}

fn obtain(pod: &Pod, container: &Container, report: &dyn Fn(News), cancel: &Cancel) -> Result<Image> {
    let name = &container.image;
    // `podman build --tag` puts `localhost/` before a name that has no registry.
    let find = || inspect(&qualified(name)).or_else(|| inspect(&format!("localhost/{name}")));
    let local = find();
    match (container.pull_policy, &local) {
        (PullPolicy::IfNotPresent | PullPolicy::Never, Some(image)) => return Ok(image.clone()),
        (PullPolicy::Never, None) => {
            bail!("the image {name} is not here, and its imagePullPolicy is Never; load it with Podman")
        }
        _ => report(News::Step(format!("Pulling {name}"))),
    }
    let is_pulled = pull(pod, name, cancel)?;
    match local {
        _ if is_pulled => {
            find().with_context(|| format!("Podman has pulled {name}, but does not find it; try again"))
        }
        Some(image) => {
            report(News::Warning(format!("cannot pull {name}, so the copy on this machine is used")));
            Ok(image)
        }
        None => bail!(
            "cannot pull {name}; Podman's reason is above. Check the name, the network and the pull secrets"
        ),
    }
}

/// Returns the ID under which a pinned image is here. If it has been pruned, whatever has its name takes its place.
pub fn present_id(name: &str, pinned: &Image) -> Option<String> {
    inspect(&pinned.id).or_else(|| inspect(&qualified(name))).map(|image| image.id)
}

/// Returns whether it has succeeded. Podman shows its own progress and errors.
pub fn pull(pod: &Pod, name: &str, cancel: &Cancel) -> Result<bool> {
    let mut command = podman(&["pull"]);
    let mut credentials = NamedTempFile::new().context("cannot create a temporary file; check TMPDIR")?;
    if !pod.pull_credentials.is_empty() {
        write!(credentials, "{}", json!({ "auths": pod.pull_credentials }))?;
        command.arg("--authfile").arg(credentials.path());
    }
    // With the transport named, no image's name can stand for a local file.
    command.arg(format!("docker://{}", qualified(name))).stdout(io::stderr());
    let status = wait_for(spawn(&mut command)?, None, cancel)?.filter(|_| !cancel.is_cancelled());
    Ok(status.context("it was interrupted")?.success())
}

fn inspect(name: &str) -> Option<Image> {
    parse_inspected(&output_of(&mut podman(&["image", "inspect", name])).ok()?)
}

fn parse_inspected(printed: &str) -> Option<Image> {
    let listed: Value = serde_json::from_str(printed).ok()?;
    let config = &listed[0]["Config"];
    // If a variable is set twice, the container gets its last value.
    let nvidia = items(&config["Env"])
        .iter()
        .rev()
        .find_map(|it| text(it).strip_prefix(VISIBLE_DEVICES)?.strip_prefix('='));
    Some(Image {
        id: listed[0]["Id"].as_str()?.to_owned(),
        user: text(&config["User"]).to_owned(),
        nvidia_devices: nvidia.unwrap_or_default().to_owned(),
        gets_nvidia_driver: false,
        lacking_dirs: BTreeSet::new(),
    })
}

fn check_user(container: &Container, image: &Image) -> Result<()> {
    let runs_as_root = match container.security.user {
        Some(user) => user == 0,
        None => is_root(&image.user),
    };
    ensure!(
        !(runs_as_root && container.security.must_not_be_root),
        "the container {} has runAsNonRoot, but would run as root; give it a runAsUser",
        container.name
    );
    Ok(())
}

/// Whether an image's `USER` is root. A runtime reads `00` and `+0` as 0 too.
fn is_root(image_user: &str) -> bool {
    let user = image_user.split(':').next().unwrap_or_default();
    matches!(user, "" | "root") || user.parse::<i64>() == Ok(0)
}

/// Completes a short name as a cluster's runtime does. Podman would ask the user, or refuse.
fn qualified(name: &str) -> String {
    let name = without_needless_tag(name);
    match name.split_once('/') {
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => name,
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    }
}

/// A cluster's runtime ignores the tag of a name that has a digest too. After `docker://`, Podman refuses such a name.
fn without_needless_tag(name: &str) -> String {
    let Some((tagged, digest)) = name.split_once('@') else { return name.to_owned() };
    match tagged.rsplit_once(':') {
        // A colon before the last slash begins the registry's port.
        Some((repository, tag)) if !tag.contains('/') => format!("{repository}@{digest}"),
        _ => name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{mangled_values, seeded};

    const INSPECTED: &str = r#"[{"Id": "3f57", "Config": {"User": "7:8", "Env":
        ["NVIDIA_VISIBLE_DEVICES=void", "NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES_2=0"]}}]"#;

    #[test]
    fn an_image_has_its_user_and_the_last_value_of_a_variable() {
        let Image { id, user, nvidia_devices, .. } = parse_inspected(INSPECTED).unwrap();
        assert_eq!([id, user, nvidia_devices], ["3f57", "7:8", "all"]);
    }

    #[test]
    fn root_is_known_however_it_is_written() {
        assert_eq!(["", ":5", "root", "0:5", "00", "+0"].map(is_root), [true; 6]);
        assert_eq!(["5:0", "10", "rooted"].map(is_root), [false; 3]);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn an_answer_of_any_shape_gives_an_image_only_with_its_id(listed in mangled_values(INSPECTED)) {
            let id = parse_inspected(&listed.to_string()).map(|image| image.id);
            prop_assert_eq!(id.as_deref(), listed.pointer("/0/Id").and_then(Value::as_str));
        }
    }

    #[test]
    fn a_short_name_is_completed() {
        for (name, want) in [
            ("busybox:1.36", "docker.io/library/busybox:1.36"),
            ("vendor/plugin", "docker.io/vendor/plugin"),
            ("localhost/plugin", "localhost/plugin"),
            ("mirror:5000/plugin@sha256:00", "mirror:5000/plugin@sha256:00"),
            ("mirror:5000/plugin:1@sha256:00", "mirror:5000/plugin@sha256:00"),
            ("busybox:1.36@sha256:00", "docker.io/library/busybox@sha256:00"),
            ("example.com/a/b:1", "example.com/a/b:1"),
        ] {
            assert_eq!(qualified(name), want);
        }
    }
}
