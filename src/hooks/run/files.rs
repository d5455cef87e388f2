//! The files of one run, in a private directory that is removed when the run ends.

use std::fmt::Display;
use std::fs::{DirBuilder, OpenOptions, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::base::files::read_at_most;
use crate::hooks::error::RunFailed;

const MAX_RESULT_BYTES: u64 = 4 << 20;
/// Twice the largest review.
const MAX_RESPONSE_BYTES: u64 = 32 << 20;

/// A variable, and the file that it names.
type FileVariable = (&'static str, &'static str);

const CONTEXT: FileVariable = ("BINDING_CONTEXT_PATH", "binding-context.json");
const METRICS: FileVariable = ("METRICS_PATH", "metrics.json");
const PATCH: FileVariable = ("KUBERNETES_PATCH_PATH", "kubernetes-patch");
const CONVERSION: FileVariable = ("CONVERSION_RESPONSE_PATH", "conversion-response.json");
const ADMISSION: FileVariable = ("ADMISSION_RESPONSE_PATH", "admission-response.json");
const VALIDATING: FileVariable = ("VALIDATING_RESPONSE_PATH", ADMISSION.1);

pub struct RunFiles(TempDir);

/// What a webhook has answered.
pub struct Responses {
    pub admission: Result<Vec<u8>, RunFailed>,
    pub conversion: Result<Vec<u8>, RunFailed>,
}

pub fn create_parent(dir: &Path) -> Result<(), RunFailed> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .map_err(|cause| RunFailed(cannot_write(dir, &cause)))
}

fn cannot_write(dir: &Path, cause: &io::Error) -> String {
    format!("cannot make its files in {}: {cause}; check that directory and its disk", dir.display())
}

impl RunFiles {
    pub fn prepare(parent: &Path, hook: &str, contexts: impl Display, keep: bool) -> Result<Self, RunFailed> {
        create_parent(parent)?;
        let name = hook.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let create = || {
            let dir = tempfile::Builder::new()
                .prefix(&format!("hook-{name:.64}-"))
                .permissions(Permissions::from_mode(0o700))
                .disable_cleanup(keep)
                .tempdir_in(parent)?;
            let create = |(_, file): FileVariable| {
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(dir.path().join(file))
            };
            let mut context = BufWriter::new(create(CONTEXT)?);
            write!(context, "{contexts}").and_then(|()| context.flush())?;
            for variable in [METRICS, PATCH, CONVERSION, ADMISSION] {
                create(variable)?;
            }
            Ok(Self(dir))
        };
        create().map_err(|cause| RunFailed(cannot_write(parent, &cause)))
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn variables(&self) -> [(&'static str, PathBuf); 6] {
        [CONTEXT, METRICS, PATCH, CONVERSION, ADMISSION, VALIDATING]
            .map(|(name, file)| (name, self.dir().join(file)))
    }

    pub fn metrics(&self) -> Result<Vec<u8>, RunFailed> {
        self.read(METRICS, MAX_RESULT_BYTES)
    }

    pub fn patch(&self) -> Result<Vec<u8>, RunFailed> {
        self.read(PATCH, MAX_RESULT_BYTES)
    }

    pub fn responses(&self) -> Responses {
        let [admission, conversion] =
            [ADMISSION, CONVERSION].map(|variable| self.read(variable, MAX_RESPONSE_BYTES));
        Responses { admission, conversion }
    }

    fn read(&self, (variable, file): FileVariable, limit: u64) -> Result<Vec<u8>, RunFailed> {
        // The file is opened without blocking, since the hook may have replaced it with a pipe.
        let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(self.dir().join(file));
        match opened.and_then(|file| read_at_most(file, limit)) {
            Err(cause) if cause.kind() == ErrorKind::FileTooLarge => {
                Err(RunFailed(format!("it wrote more than {} MiB to {variable}; write less", limit >> 20)))
            }
            Ok(bytes) => Ok(bytes),
            Err(cause) => Err(RunFailed(format!(
                "cannot read its {variable}: {cause}; have it leave that file in place"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn any_name_makes_one_directory_whose_results_are_bounded() {
        let parent = tempfile::tempdir().unwrap();
        let files = RunFiles::prepare(parent.path(), &"../é/".repeat(100), "[]", false).unwrap();
        assert_eq!(files.dir().parent(), Some(parent.path()));
        assert_eq!((files.read(CONTEXT, 2), files.patch()), (Ok(b"[]".into()), Ok(Vec::new())));

        let metrics = files.dir().join(METRICS.1);
        fs::File::create(&metrics).unwrap().set_len(1 << 40).unwrap();
        assert!(files.metrics().unwrap_err().0.contains("more than 4 MiB to METRICS_PATH"));
        fs::remove_file(&metrics).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &metrics, 0o600.into()).unwrap();
        assert_eq!(files.metrics(), Ok(Vec::new()));
        drop(files);
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
    }
}
