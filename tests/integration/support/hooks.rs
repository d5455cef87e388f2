use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use serde_json::Value;

use super::{Host, eventually};

pub const ON_STARTUP: &str = "onStartup: 1";
pub const QUICK_RETRIES: &str = "--hook-retry-delay=10ms";

/// A configuration with one binding, whose further fields are in `rest`.
pub fn on_events(types: &str, rest: &str) -> String {
    format!("nodeplug: [{{events: [{types}], {rest}}}]")
}

/// An orphan that nothing reaps counts too.
pub fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).map_or(true, |stat| stat.contains(") Z "))
}

impl Host {
    /// Puts a file among the hooks in one step, with no mode that depends on the umask.
    pub fn put(&self, name: &str, mode: u32, content: &str) -> PathBuf {
        let (top, draft, path) = (self.scratch(""), self.scratch("draft"), self.scratch("hooks").join(name));
        fs::set_permissions(&top, Permissions::from_mode(fs::metadata(&top).unwrap().mode() & 0o755))
            .unwrap();
        DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap()).unwrap();
        fs::write(&draft, content).unwrap();
        fs::set_permissions(&draft, Permissions::from_mode(mode)).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    /// A script that works in the scratch directory. `await FILE` waits there for a file, or for the test's end.
    pub fn script(&self, name: &str, text: &str) -> PathBuf {
        let top = self.scratch("").display().to_string();
        let wait = format!("await() {{ until [ -e \"$1\" ]; do [ -d {top} ] || exit 1; sleep 0.01; done; }}");
        self.put(name, 0o755, &format!("#!/bin/sh\ncd {top}\n{wait}\n{text}\n"))
    }

    /// A v1 hook that notes each of its runs for [`Self::runs`] and in `order`, and then does `action`.
    pub fn write_hook(&self, name: &str, config: &str, action: &str) -> PathBuf {
        let answer =
            format!("if [ \"$1\" = --config ]; then cat <<'END'\nconfigVersion: v1\n{config}\nEND\nexit; fi");
        let note =
            format!("echo {name} >>order; cat \"$BINDING_CONTEXT_PATH\" >>{}.runs", name.replace('/', "_"));
        self.script(name, &format!("{answer}\n{note}\n{action}"))
    }

    /// Returns once the running daemon has loaded it.
    #[track_caller]
    pub fn add_hook(&self, name: &str, config: &str, action: &str) -> PathBuf {
        let path = self.write_hook(name, config, action);
        self.hook(name, |hook| hook["configVersion"] == "v1" && hook["state"] != "Broken");
        path
    }

    /// Waits until the hook satisfies `holds`, and returns it.
    #[track_caller]
    pub fn hook(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let look = || self.get("hooks").into_iter().find(|hook| hook["name"] == name);
        eventually(look, |hook| hook.as_ref().is_some_and(&holds)).unwrap()
    }

    #[track_caller]
    pub fn hook_is(&self, name: &str, state: &str, error: &str) -> Value {
        self.hook(name, |hook| {
            hook["state"] == state && hook["error"].as_str().unwrap_or_default().contains(error)
        })
    }

    /// The whole lines of a file in the scratch directory.
    pub fn lines(&self, file: &str) -> Vec<String> {
        let text = fs::read_to_string(self.scratch(file)).unwrap_or_default();
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(String::from).collect()
    }

    #[track_caller]
    pub fn await_lines(&self, file: &str, count: usize) -> Vec<String> {
        eventually(|| self.lines(file), |lines| lines.len() >= count)
    }

    /// Waits until the hook has been started `count` times, and returns the contexts of each run.
    #[track_caller]
    pub fn runs(&self, name: &str, count: usize) -> Vec<Vec<Value>> {
        let lines = self.await_lines(&format!("{name}.runs"), count);
        lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn touch(&self, file: &str) {
        fs::write(self.scratch(file), "").unwrap();
    }

    /// Makes a PluginFailed event whose `name` is this, by a Register call that is refused. A repeat makes none.
    pub fn signal_hooks(&self, name: &str) {
        self.register(name, "none.sock", "v0").unwrap_err();
    }
}
