//! Where things are under the root directory. Plugins hard-code these names.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::linux::selinux;

pub const KUBELET_ROOT: &str = "/var/lib/kubelet";
pub const USUAL_RUN_DIR: &str = "/run/nodeplug";
/// The name of the host's socket in both `device-plugins/` and `pod-resources/`.
pub const HOST_SOCKET: &str = "kubelet.sock";

pub type CreateDir = fn(&Path) -> io::Result<()>;

pub struct Layout {
    pub root: PathBuf,
    pub registry: PathBuf,
    pub plugins: PathBuf,
    pub device_plugins: PathBuf,
    pub pod_resources: PathBuf,
    pub pods: PathBuf,
    /// Where CSI volumes are staged.
    pub csi: PathBuf,
}

impl Layout {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            registry: root.join("plugins_registry"),
            plugins: root.join("plugins"),
            device_plugins: root.join("device-plugins"),
            pod_resources: root.join("pod-resources"),
            pods: root.join("pods"),
            csi: root.join("plugins/kubernetes.io/csi"),
        }
    }

    /// Each directory below the root, with the way to create it.
    pub fn directories(&self) -> [(&Path, CreateDir); 5] {
        [
            (&self.registry, create_plugin_dir),
            (&self.plugins, create_plugin_dir),
            (&self.device_plugins, create_plugin_dir),
            (&self.pod_resources, create_dir),
            (&self.pods, create_dir),
        ]
    }

    pub fn register_socket(&self) -> PathBuf {
        self.device_plugins.join(HOST_SOCKET)
    }

    pub fn pod_resources_socket(&self) -> PathBuf {
        self.pod_resources.join(HOST_SOCKET)
    }
}

/// Creates a directory with the mode that kubelet uses. An existing directory keeps its mode.
pub fn create_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o750).create(path)
}

/// Creates a directory that every user may look into.
pub fn create_open_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)
}

/// Creates a directory that only its owner may look into. Missing parents are open to every user.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), create_open_dir)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Creates a directory in which plugins can make sockets, even from containers that SELinux confines.
pub fn create_plugin_dir(path: &Path) -> io::Result<()> {
    create_dir(path)?;
    if selinux::is_enabled()
        && let Err(cause) = selinux::label_for_containers(path)
    {
        log::warn!(
            "cannot label {} for SELinux: {cause}; if plugins in containers cannot use it, \
             run `chcon -t container_file_t` on it",
            path.display()
        );
    }
    Ok(())
}
