//! `local` and `hostPath` volumes. The container runtime mounts their own path, so there is nothing to undo.

use std::fs::{self, File, FileType};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::group::give_to_group;
use super::label::label_for_containers;
use super::occupants::{Location, Occupant};
use super::owner::Message;
use super::{Consumer, MountRequest, Mounted, Session, joined, mount_table};
use crate::base::layout::create_open_dir;
use crate::base::text::listed;
use crate::base::threads::ask;
use crate::kube::text;
use crate::rpc::Failure;
use crate::storage::objects::{AccessMode, Volume};
use crate::workloads::cdi::is_bind_flag;

#[derive(Clone, Debug)]
pub struct LocalSource {
    pub volume: String,
    path: String,
    /// One of `hostPath`'s types.
    kind: String,
    is_host_path: bool,
    is_block: bool,
    read_only: bool,
    options: Vec<String>,
    is_for_one_grant: bool,
    /// Where the disk that holds the volume must be mounted.
    disk: Option<PathBuf>,
}

impl LocalSource {
    pub fn new(volume: &Volume, mode: AccessMode, read_only: bool) -> Self {
        let spec = volume.spec();
        let is_block = volume.is_block();
        let (path, kind) = match (&spec.host_path, &spec.local) {
            (Some(source), _) => (source.path.clone(), text(&source.type_)),
            (_, local) => (local.clone().unwrap_or_default().path, "Directory"),
        };
        Self {
            volume: volume.name().to_owned(),
            path,
            kind: if is_block { "BlockDevice" } else { kind }.to_owned(),
            is_host_path: spec.host_path.is_some(),
            is_block,
            read_only,
            options: volume.mount_flags().map(str::to_owned).collect(),
            is_for_one_grant: mode == AccessMode::ReadWriteOncePod,
            disk: volume.disk().map(Path::to_owned),
        }
    }

    pub fn offer(
        &self,
        consumer: &Consumer,
        request: &MountRequest,
        session: &Session,
    ) -> Result<Mounted, Failure> {
        let path = Path::new(&self.path);
        let read_only = request.read_only || self.read_only;
        // The disk is checked first, so that no directory is created where the disk belongs.
        let table = mount_table()?;
        if let Some(disk) = self.disk.iter().chain(&request.disk).find(|disk| !table.has(disk)) {
            return Err(Failure::postponed(Volume::describe_missing_disk(disk)));
        }
        let found = self.find().map_err(|cause| {
            // A missing path is worth retrying, since its disk may be mounted late.
            let failure =
                if cause.kind() == ErrorKind::NotFound { Failure::postponed } else { Failure::lasting };
            failure(format!("{}: {cause}; check the path in the pv {}", self.path, self.volume))
        })?;
        let (is_right, wanted) = match self.kind.trim_end_matches("OrCreate") {
            "Directory" => (found.is_dir(), "a directory"),
            "File" => (found.is_file(), "a file"),
            "Socket" => (found.is_socket(), "a socket"),
            "CharDevice" => (found.is_char_device(), "a character device"),
            "BlockDevice" => (found.is_block_device(), "a block device"),
            _ => (true, ""),
        };
        if !is_right {
            let advice = match found.is_block_device() {
                true => {
                    "nodeplug formats no disk, so mount it and give that directory, or use volumeMode: Block"
                }
                false => "check the path",
            };
            return Err(Failure::lasting(format!(
                "{} of the pv {} is not {wanted}; {advice}",
                self.path, self.volume
            )));
        }

        let location = (!self.is_block).then(|| self.occupy(consumer, session)).transpose()?;
        // Looking at the path may have had an automounter mount it.
        let table = mount_table()?;
        let disk = location
            .as_ref()
            .and_then(|location| table.holding(&location.real))
            .map(|mount| mount.point.clone());

        let mut warnings = Vec::from_iter(self.describe_unused_options());
        match consumer.group.filter(|_| !read_only && !self.is_block) {
            Some(_) if self.is_host_path => warnings.push("a hostPath volume keeps its group".to_owned()),
            Some(group) => warnings.extend(give_to_group(path, group, &session.cancel)?),
            None => {}
        }
        if let Some(location) = location.as_ref().filter(|_| !self.is_host_path && !read_only) {
            warnings.extend(label_for_containers(&location.real, &table, &session.cancel)?);
        }
        Ok(Mounted {
            volume: self.volume.clone(),
            host_path: if self.is_block { real_device(path)? } else { self.path.clone() },
            is_device: self.is_block,
            is_path_of_device: !self.is_block && (found.is_block_device() || found.is_char_device()),
            read_only,
            options: self.options.clone(),
            mount_point: disk.filter(|point| point != Path::new("/")),
            location,
            warning: joined(warnings),
        })
    }

    /// Warns of the mount options that have no effect. It gives only their names, since a value could be a
    /// password.
    fn describe_unused_options(&self) -> Option<String> {
        let is_used = |option: &str| {
            is_bind_flag(option) || ["ro", "rw", "bind", "rbind", "defaults"].contains(&option)
        };
        let unused = self.options.iter().filter(|option| !is_used(option));
        let names = listed(unused.filter_map(|option| option.split('=').next()));
        (!names.is_empty()).then(|| {
            format!(
                "the mountOptions {names} have no effect on a bind mount; give them where the disk is mounted"
            )
        })
    }

    fn occupy(&self, consumer: &Consumer, session: &Session) -> Result<Location, Failure> {
        let location = Location::of(self.path.as_ref(), self.is_for_one_grant)
            .map_err(|cause| Failure::of_io(&self.path, &cause, "check the path in its pv"))?;
        let occupant = Occupant {
            grant: consumer.name.clone(),
            volume: self.volume.clone(),
            location: location.clone(),
        };
        let question = |reply| Message::Occupy {
            uid: consumer.uid.clone(),
            occupant,
            cancel: session.cancel.clone(),
            reply,
        };
        ask("volumes", &session.context.inbox, question).map_err(Failure::postponed)??;
        Ok(location)
    }

    fn find(&self) -> io::Result<FileType> {
        match (fs::metadata(&self.path), self.kind.as_str()) {
            (Err(cause), "" | "DirectoryOrCreate") if cause.kind() == ErrorKind::NotFound => {
                create_open_dir(self.path.as_ref())?;
            }
            (Err(cause), "FileOrCreate") if cause.kind() == ErrorKind::NotFound => {
                File::create_new(&self.path)?;
            }
            (found, _) => return Ok(found?.file_type()),
        }
        Ok(fs::metadata(&self.path)?.file_type())
    }
}

/// Resolves the links in the path of a block device, since CDI does not accept a link for a device.
pub fn real_device(path: &Path) -> Result<String, Failure> {
    let is_device =
        |real: &std::path::PathBuf| fs::metadata(real).is_ok_and(|file| file.file_type().is_block_device());
    let real =
        path.canonicalize().ok().filter(is_device).and_then(|real| real.into_os_string().into_string().ok());
    real.ok_or_else(|| Failure::lasting(format!("there is no block device at {}", path.display())))
}
