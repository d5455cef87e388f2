//! Passes a container's variables to Podman. None goes on the command line, which every user can read.

use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::container::ContainerRunner;
use crate::base::files::write_privately;
use crate::install::podman::podman;
use crate::install::program::{output_of, spawn};
use crate::install::record::remove_file;
use crate::install::text::{Fact, Facts, Text};

/// Podman reads lines of up to 64 KiB. The rest is room for the facts in a value.
const MAX_LINE_BYTES: usize = 32 << 10;

impl ContainerRunner<'_> {
    /// Writes a file with a line for each variable. A value that no line can hold becomes one of Podman's secrets.
    pub(super) fn variable_options(&self, facts: &Facts) -> Result<Vec<String>> {
        let env = &self.container.env;
        let of_api = [("KUBERNETES_SERVICE_HOST", Fact::ApiHost), ("KUBERNETES_SERVICE_PORT", Fact::ApiPort)];
        let of_api = of_api.into_iter().filter(|(name, _)| !env.contains_key(*name));
        let mut lines: String =
            of_api.filter_map(|(name, fact)| Some(format!("{name}={}\n", facts.get(&fact)?))).collect();
        let file = self.variables_file();
        let mut options = vec![format!("--env-file={}", file.display())];
        for (name, text) in env {
            let value = text.filled(facts);
            if fits_a_line(name, text) {
                lines += &format!("{name}={value}\n");
                continue;
            }
            let secret = self.secret_name(name);
            create_secret(&secret, &value).with_context(|| format!("cannot pass on the variable {name}"))?;
            options.push(format!("--secret={secret},type=env,target={name}"));
        }
        write_privately(&file, &lines).with_context(|| format!("cannot write {}", file.display()))?;
        Ok(options)
    }

    pub(super) fn forget_variables(&self) -> Result<()> {
        for (name, _) in self.container.env.iter().filter(|(name, text)| !fits_a_line(name, text)) {
            // This fails if the secret is gone already. Podman 4.3 has no `--ignore` here.
            let _ = output_of(&mut podman(&["secret", "rm", &self.secret_name(name)]));
        }
        remove_file(&self.variables_file())
    }

    fn variables_file(&self) -> PathBuf {
        self.pod.volatile_dir().join(format!("{}.env", self.container.name))
    }

    /// Podman 4.3 takes up to 64 characters.
    fn secret_name(&self, variable: &str) -> String {
        format!("nodeplug-{}", hex::encode(&Sha256::digest(format!("{} {variable}", self.name()))[..16]))
    }
}

fn fits_a_line(name: &str, text: &Text) -> bool {
    name.len() + text.size() < MAX_LINE_BYTES && !text.filled(&Facts::new()).contains(['\n', '\r'])
}

fn create_secret(name: &str, value: &str) -> Result<()> {
    let mut child =
        spawn(podman(&["secret", "create", name, "-"]).stdin(Stdio::piped()).stdout(Stdio::null()))?;
    let written = child.stdin.take().map(|mut pipe| pipe.write_all(value.as_bytes()));
    ensure!(child.wait()?.success(), "`podman secret create` has failed");
    Ok(written.transpose().map(drop)?)
}
