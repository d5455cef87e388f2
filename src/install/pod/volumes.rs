//! The directories behind a pod's volumes.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::PodRunner;
use crate::base::layout::create_open_dir;
use crate::install::plan::{self, Content, Mount, Source};
use crate::install::text::Facts;

const EMPTY_DIR_MODE: u32 = 0o777;
const DIR_MODE: u32 = 0o755;
const SET_GROUP_ID: u32 = 0o2000;
const GROUP_MAY_READ: u32 = 0o040;

impl PodRunner<'_> {
    fn source(&self, volume: &str) -> Result<&Source> {
        self.pod
            .volumes
            .get(volume)
            .with_context(|| format!("the pod has no volume {volume}; install it again"))
    }

    /// Only root can enter the directories above these. What is not secret lies on disk, since the run directory is
    /// small and may forbid running a ConfigMap's scripts.
    pub(super) fn volume_dir(&self, volume: &str) -> Result<PathBuf> {
        Ok(match self.source(volume)? {
            Source::HostPath { path, .. } => path.clone(),
            source if source.is_in_memory() => self.volatile_dir().join("volumes").join(volume),
            _ => self.install.pod_dir(self.revision.instance(self.pod)?).join(volume),
        })
    }

    pub(super) fn make_volumes(&self, facts: &Facts) -> Result<()> {
        for (name, source) in &self.pod.volumes {
            let dir = self.volume_dir(name)?;
            let made = match source {
                // An init container may create it, so it is looked at when a container that mounts it starts.
                Source::HostPath { .. } => Ok(()),
                Source::EmptyDir { .. } if dir.exists() => Ok(()),
                Source::EmptyDir { .. } => self.make_dir(&dir, EMPTY_DIR_MODE),
                Source::Files(files) => self
                    .make_dir(&dir, DIR_MODE)
                    .and_then(|()| files.iter().try_for_each(|file| self.write(&dir, file, facts))),
            };
            made.with_context(|| format!("cannot make the volume {name} in {}", dir.display()))?;
        }
        Ok(())
    }

    /// Returns the path on the host that the mount shows.
    pub(super) fn mount_source(&self, mount: &Mount) -> Result<PathBuf> {
        let dir = self.volume_dir(&mount.volume)?;
        if let Source::HostPath { kind, .. } = self.source(&mount.volume)? {
            prepare_host_path(&dir, kind)
                .with_context(|| format!("the volume {} at {}", mount.volume, dir.display()))?;
        }
        if mount.sub_path.as_os_str().is_empty() {
            return Ok(dir);
        }
        self.sub_path(&dir, &mount.sub_path)
            .with_context(|| format!("the subPath {} in {}", mount.sub_path.display(), dir.display()))
    }

    /// A container may have put a link in the volume, and the mount must not follow it to elsewhere on the host.
    fn sub_path(&self, dir: &Path, sub_path: &Path) -> Result<PathBuf> {
        let dir = dir.canonicalize()?;
        let mode = fs::metadata(&dir)?.permissions().mode();
        let mut path = dir.clone();
        for name in sub_path {
            path.push(name);
            if fs::symlink_metadata(&path).is_err() {
                self.make_dir(&path, mode)?;
            }
            path = path.canonicalize()?;
            ensure!(path.starts_with(&dir), "a link leads out of the volume; remove the link");
        }
        Ok(path)
    }

    fn make_dir(&self, dir: &Path, mode: u32) -> io::Result<()> {
        create_open_dir(dir)?;
        chown(dir, None, self.pod.fs_group)?;
        fs::set_permissions(dir, Permissions::from_mode(mode | self.pod.fs_group.map_or(0, |_| SET_GROUP_ID)))
    }

    fn write(&self, dir: &Path, file: &plan::File, facts: &Facts) -> io::Result<()> {
        let path = dir.join(&file.path);
        let bytes = match &file.content {
            Content::Text(text) => text.filled(facts).into_bytes(),
            Content::Bytes { base64, .. } => STANDARD.decode(base64).map_err(io::Error::other)?,
        };
        self.make_dir(path.parent().unwrap_or(dir), DIR_MODE)?;
        fs::write(&path, bytes)?;
        chown(&path, None, self.pod.fs_group)?;
        fs::set_permissions(
            &path,
            Permissions::from_mode(file.mode | self.pod.fs_group.map_or(0, |_| GROUP_MAY_READ)),
        )
    }
}

/// Creates the path or checks it, as its `type` says. Without a type, a runtime creates a directory.
fn prepare_host_path(path: &Path, kind: &str) -> Result<()> {
    if !path.exists() {
        match kind {
            "" | "DirectoryOrCreate" => create_open_dir(path)?,
            "FileOrCreate" => drop(File::create_new(path)?),
            _ => {}
        }
    }
    let found = fs::metadata(path)
        .ok()
        .context("it does not exist; create it, or check that the plugin suits this machine")?
        .file_type();
    let fits = match kind.trim_end_matches("OrCreate") {
        "Directory" => found.is_dir(),
        "File" => found.is_file(),
        "Socket" => found.is_socket(),
        "CharDevice" => found.is_char_device(),
        "BlockDevice" => found.is_block_device(),
        _ => true,
    };
    ensure!(fits, "it is not of the type {kind}; correct the path or the type");
    Ok(())
}
