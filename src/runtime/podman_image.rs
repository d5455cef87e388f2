//! Keeps an image from asking for a grant.
//!
//! Before 4.5.1, Podman gives a container the annotations of its image's manifest. Later versions take the whole
//! configuration from an image that holds a checkpoint. Nothing in the configuration says where an annotation came
//! from, so the image's manifests are read from Podman's storage. Docker takes no annotation from an image.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use semver::Version;
use serde::Deserialize;

use super::programs::find_program;
use super::protocol::REQUEST;

const FIRST_SAFE_VERSION: Version = Version::new(4, 5, 1);
/// The annotation that makes an image a checkpoint.
const CHECKPOINT: &str = "io.podman.annotations.checkpoint.runtime.name";
/// The second file lists the containers that were started with `--rm`.
const CONTAINER_LISTS: [&str; 2] = ["containers.json", "volatile-containers.json"];
/// An image has a further manifest for each digest that it was pulled by. Such a file's name is `=` and then
/// `manifest-DIGEST` in base64.
const MANIFEST_PREFIXES: [&str; 2] = ["manifest", "=bWFuaWZlc3Qt"];

#[derive(Deserialize)]
struct Container {
    id: String,
    /// Empty for a container with `--rootfs`.
    #[serde(default)]
    image: String,
}

/// Fails unless the container's request is known to be its user's.
pub fn check_not_from_image(bundle: &Path, id: &str) -> Result<()> {
    // Podman's bundles are at `STORAGE/DRIVER-containers/ID/userdata`.
    let containers_dir = bundle.ancestors().nth(2).filter(|_| bundle.ends_with("userdata"));
    let Some(containers_dir) = containers_dir.and_then(Path::to_str) else { return Ok(()) };
    let Some(prefix) = containers_dir.strip_suffix("-containers") else { return Ok(()) };
    let manifests = match image_of(containers_dir.as_ref(), id) {
        Some(image) if image.is_empty() => return Ok(()),
        Some(image) => manifests_in(&Path::new(&format!("{prefix}-images")).join(image)),
        None => Vec::new(),
    };
    if manifests.is_empty() {
        return check_version();
    }
    for manifest in manifests {
        let text = fs::read(&manifest).with_context(|| format!("cannot read {}", manifest.display()))?;
        if has_string(&text, &[REQUEST, CHECKPOINT]) {
            bail!(
                "its image has this annotation or holds a checkpoint, and only you may ask for devices; use another image"
            );
        }
    }
    Ok(())
}

fn image_of(containers_dir: &Path, id: &str) -> Option<String> {
    CONTAINER_LISTS.iter().find_map(|list| {
        let containers: Vec<Container> =
            serde_json::from_slice(&fs::read(containers_dir.join(list)).ok()?).ok()?;
        Some(containers.into_iter().find(|container| container.id == id)?.image)
    })
}

fn manifests_in(image_dir: &Path) -> Vec<PathBuf> {
    let is_manifest = |file: &fs::DirEntry| {
        MANIFEST_PREFIXES
            .iter()
            .any(|prefix| file.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    fs::read_dir(image_dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(is_manifest)
        .map(|file| file.path())
        .collect()
}

/// For an image that is kept elsewhere, as in an additional image store.
fn check_version() -> Result<()> {
    let output =
        find_program("podman").and_then(|podman| Command::new(podman).arg("--version").output().ok());
    let printed =
        output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    let version = printed.split_whitespace().last().and_then(|word| Version::parse(word).ok());
    ensure!(
        version.is_some_and(|version| version >= FIRST_SAFE_VERSION),
        "this may be its image's annotation, and the image is not in Podman's own storage to be checked; \
         pull the image, or use Podman {FIRST_SAFE_VERSION} or later"
    );
    Ok(())
}

/// Whether any string in the JSON is among `wanted`, or cannot be decoded. It looks at every string, because Podman
/// takes keys in any case, and merges the maps of a key that is repeated.
fn has_string(mut json: &[u8], wanted: &[&str]) -> bool {
    while let Some(start) = json.iter().position(|byte| *byte == b'"') {
        let mut strings = serde_json::Deserializer::from_slice(&json[start..]).into_iter::<String>();
        match strings.next() {
            Some(Ok(text)) if !wanted.contains(&text.as_str()) => {
                json = &json[start + strings.byte_offset()..]
            }
            _ => return true,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn an_annotation_is_found_however_it_is_written() {
        let cases = [
            (r#"{"annotations": {"nodeplug.local/request": "device=a/b"}}"#, true),
            (r#"{"ANNOTATIONS": {"nodeplug.local\/reques\u0074": ""}, "ANNOTATIONS": {}}"#, true),
            (r#"{"a": "\\", "annotations": {"nodeplug.local/request": ""}}"#, true),
            (r#"{"annotations": {"a": "\ud800"}}"#, true),
            (r#"{"annotations": {"help": "run it with \"nodeplug.local/request\""}}"#, false),
            (r#"{"schemaVersion": 2, "layers": []}"#, false),
        ];
        for (json, want) in cases {
            assert_eq!(has_string(json.as_bytes(), &[REQUEST]), want, "{json}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_text_hides_an_annotation_or_passes_for_one(
            before in r#"[\\"{}:, u0é\n]{0,8}"#,
            is_there: bool,
            escaped: Index,
        ) {
            let key = if is_there { REQUEST.to_owned() } else { format!("\"{REQUEST}\"") };
            let manifest = serde_json::json!({ "before": before, "annotations": { key: "" } }).to_string();
            let at = escaped.index(REQUEST.len());
            let spelling = format!("{}\\u{:04x}{}", &REQUEST[..at], REQUEST.as_bytes()[at], &REQUEST[at + 1..]);
            prop_assert_eq!(has_string(manifest.replace(REQUEST, &spelling).as_bytes(), &[REQUEST]), is_there);
        }
    }
}
