//! kubelet's paths for a CSI volume, and the directories that lead to them. Nothing is removed recursively.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::{Consumer, CsiSource, VolumeId};
use crate::base::layout::{Layout, create_dir};
use crate::base::linux::acl::{self, Guest};
use crate::base::linux::users::is_admin;
use crate::rpc::Failure;

/// A file that describes the volume, beside its mount point. Some drivers read it to find their mounts again.
const NOTE: &str = "vol_data.json";
const DIR_MODE: u16 = 0o750;
/// The permission bits of other users.
const OTHERS_ALL: u32 = 0o007;
const OTHERS_SEARCH: u32 = 0o001;

pub struct Paths {
    layout: Layout,
    volume: String,
    is_block: bool,
    note: serde_json::Value,
    pub staging: PathBuf,
}

impl Paths {
    pub fn new(root: &Path, source: &CsiSource) -> Self {
        let layout = Layout::new(root);
        let is_block = source.access.is_block;
        let volume = source.volume.clone();
        let staging = if is_block {
            layout.csi.join("volumeDevices/staging").join(&volume)
        } else {
            layout.csi.join(&source.driver).join(digest(&source.handle)).join("globalmount")
        };
        let note = json!({
            "specVolID": volume,
            "driverName": source.driver,
            "volumeHandle": source.handle,
            "volumeLifecycleMode": "Persistent",
        });
        Self { layout, volume, is_block, note, staging }
    }

    /// The path at which the volume is published for a consumer. The driver creates it.
    pub fn target(&self, consumer: &str) -> PathBuf {
        if self.is_block {
            self.layout.csi.join("volumeDevices/publish").join(&self.volume).join(consumer)
        } else {
            self.layout.pods.join(consumer).join("volumes/kubernetes.io~csi").join(&self.volume).join("mount")
        }
    }

    pub fn prepare_staging(&self, node: &str) -> Result<(), Failure> {
        // `create_dir` is avoided because it would look at whatever is mounted there.
        let create = || match fs::create_dir(&self.staging) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created
                .and_then(|()| fs::set_permissions(&self.staging, Permissions::from_mode(DIR_MODE.into()))),
        };
        self.prepare_parent(&self.staging, node)
            .and_then(|()| create())
            .map_err(|cause| cannot_create(&self.staging, &cause))
    }

    pub fn prepare_target(&self, consumer: &Consumer, node: &str) -> Result<(), Failure> {
        let target = self.target(&consumer.uid);
        self.prepare_parent(&target, node).map_err(|cause| cannot_create(&target, &cause))?;
        if self.is_block { Ok(()) } else { let_user_reach(&self.layout, &target, consumer.user) }
    }

    fn prepare_parent(&self, path: &Path, node: &str) -> io::Result<()> {
        path.parent().map_or(Ok(()), create_dir)?;
        let mut note = self.note.clone();
        note["nodeName"] = node.into();
        let file = path.with_file_name(NOTE);
        let note = note.to_string();
        // A file that is up to date is not written again, since on a full disk that would leave it empty.
        if self.is_block || fs::read(&file).is_ok_and(|old| old == note.as_bytes()) {
            Ok(())
        } else {
            fs::write(file, note)
        }
    }

    /// Removes the staging path. Nothing may be mounted there.
    pub fn clear_staging(&self) {
        let own_parents = if self.is_block { 0 } else { 1 };
        self.clear(&self.staging, own_parents);
    }

    /// Removes a consumer's target path. Nothing may be mounted there.
    pub fn clear_target(&self, consumer: &str) {
        let own_parents = if self.is_block { 1 } else { 4 };
        self.clear(&self.target(consumer), own_parents);
    }

    /// Removes `path`, and then as many as `parents` of the directories above it.
    fn clear(&self, path: &Path, parents: usize) {
        let removed = fs::remove_dir(path).or_else(|cause| match cause.kind() {
            ErrorKind::NotADirectory => fs::remove_file(path),
            ErrorKind::NotFound => Ok(()),
            _ => Err(cause),
        });
        if let Err(cause) = removed {
            return log::warn!(
                "left {} in place: {cause}; see what is there, and remove it yourself",
                path.display()
            );
        }
        let _ = fs::remove_file(path.with_file_name(NOTE));
        // Errors are ignored: a parent may still hold another volume's directory, or may have been removed before a
        // crash.
        for dir in path.ancestors().skip(1).take(parents) {
            let _ = fs::remove_dir(dir);
        }
    }
}

/// Returns path fragments that identify a volume. Every path at which it is staged or published, under any root,
/// contains one of them.
pub fn marks(volume: &str, id: &VolumeId) -> [String; 4] {
    let [file_system, staged, published] =
        ["kubernetes.io~csi", "volumeDevices/staging", "volumeDevices/publish"]
            .map(|dir| format!("{dir}/{volume}"));
    [file_system, staged, published, format!("{}/{}", id.driver, digest(&id.handle))]
}

/// Whether `point` is a path at which a volume is staged, published or shown to a job, under any root.
pub fn is_our_path(point: &Path) -> bool {
    let point = point.to_string_lossy();
    ["/plugins/kubernetes.io/csi/", "/volumes/kubernetes.io~csi/", "/volumes/nodeplug.local~read-only/"]
        .iter()
        .any(|dirs| point.contains(dirs))
}

fn digest(handle: &str) -> String {
    hex::encode(Sha256::digest(handle))
}

fn cannot_create(path: &Path, cause: &io::Error) -> Failure {
    Failure::of_io(
        format!("cannot prepare {}", path.display()),
        cause,
        "check that the daemon may write there",
    )
}

/// Makes the directories between `pods/` and `target` searchable for the user's own command or rootless runtime,
/// and for nobody else.
pub fn let_user_reach(layout: &Layout, target: &Path, user: u32) -> Result<(), Failure> {
    if is_admin(user) {
        return Ok(());
    }
    // An ACL is used because, as a directory's owner, the user could put a link where a volume is about to be
    // mounted.
    let mut own = target.ancestors().skip(1).take_while(|dir| *dir != layout.pods);
    let opened = own.try_for_each(|dir| acl::admit(dir, DIR_MODE, Guest::User(user), acl::SEARCH));
    opened.and_then(|()| open_way_to_pods(layout)).map_err(|cause| {
        Failure::lasting(format!(
            "cannot let user {user} reach {}: {cause}; keep --root-dir on a file system with ACLs",
            target.display()
        ))
    })
}

/// Makes the root directory searchable. Its mode was all that protected the directories in it, so they are closed
/// to other users first.
fn open_way_to_pods(layout: &Layout) -> io::Result<()> {
    let change = |dir: &Path, change: fn(u32) -> u32| {
        fs::set_permissions(dir, Permissions::from_mode(change(fs::metadata(dir)?.permissions().mode())))
    };
    if fs::metadata(&layout.root)?.permissions().mode() & OTHERS_SEARCH == 0 {
        for (dir, _) in layout.directories().iter() {
            change(dir, |mode| mode & !OTHERS_ALL)?;
        }
    }
    [&layout.pods, &layout.root].into_iter().try_for_each(|dir| change(dir, |mode| mode | OTHERS_SEARCH))
}
