//! Finds the lines that the configuration of Docker or Podman lacks for the runtime and the volume driver.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::linux::programs::find_program;
use crate::views::{EngineView, MissingLine};

const DOCKER_FILE: &str = "/etc/docker/daemon.json";
/// Docker finds the sockets in this directory by itself.
const DOCKER_SOCKET: &str = "/run/docker/plugins/nodeplug.sock";
const DOCKER_SPEC: &str = "/etc/docker/plugins/nodeplug.spec";
/// Podman reads these in order, and a later value wins.
const PODMAN_FILES: [&str; 3] = [
    "/usr/share/containers/containers.conf",
    "/etc/containers/containers.conf",
    "/etc/containers/containers.conf.d/*.conf",
];
const PODMAN_FILE_OF_OURS: &str = "/etc/containers/containers.conf.d/nodeplug.conf";
/// Podman's default of 5 s is too short to attach a disk.
const PODMAN_TIMEOUT_SECONDS: u32 = 120;

/// `socket` is the volume driver's, if that is on.
pub fn views(socket: Option<&Path>) -> Vec<EngineView> {
    let runtime = std::env::current_exe().unwrap_or_default().with_file_name("nodeplug-runtime");
    let mut views = Vec::new();
    if find_program("dockerd").is_some() {
        let config = fs::read_to_string(DOCKER_FILE).unwrap_or_default();
        let unknown_socket =
            socket.filter(|socket| *socket != DOCKER_SOCKET && !Path::new(DOCKER_SPEC).exists());
        views.push(EngineView {
            name: "Docker".to_owned(),
            missing: docker_lacks(&config, &runtime, unknown_socket),
        });
    }
    if find_program("podman").is_some() {
        let files: Vec<PathBuf> =
            PODMAN_FILES.iter().flat_map(|pattern| glob::glob(pattern)).flatten().flatten().collect();
        let configs = files.iter().filter_map(|file| fs::read_to_string(file).ok());
        views
            .push(EngineView { name: "Podman".to_owned(), missing: podman_lacks(configs, &runtime, socket) });
    }
    views
}

fn line(file: &str, section: Option<&str>, line: String) -> MissingLine {
    MissingLine { file: file.to_owned(), section: section.map(str::to_owned), line }
}

fn docker_lacks(config: &str, runtime: &Path, unknown_socket: Option<&Path>) -> Vec<MissingLine> {
    let config: Value = serde_json::from_str(config.trim_start_matches('\u{feff}')).unwrap_or_default();
    let entry = format!("\"nodeplug\": {{\"path\": {}}}", json!(runtime.to_string_lossy()));
    let mut missing = Vec::new();
    if config["runtimes"].is_null() {
        missing.push(line(DOCKER_FILE, None, format!("\"runtimes\": {{{entry}}}")));
    } else if config["runtimes"]["nodeplug"].is_null() {
        missing.push(line(DOCKER_FILE, Some("\"runtimes\""), entry));
    }
    missing
        .extend(unknown_socket.map(|socket| line(DOCKER_SPEC, None, format!("unix://{}", socket.display()))));
    missing
}

fn podman_lacks(
    configs: impl Iterator<Item = String>,
    runtime: &Path,
    socket: Option<&Path>,
) -> Vec<MissingLine> {
    #[derive(Deserialize)]
    struct Config {
        engine: Value,
    }
    let engines: Vec<_> =
        configs.filter_map(|text| Some(toml::from_str::<Config>(&text).ok()?.engine)).collect();
    let setting = |pointer: &str| engines.iter().rev().find_map(|engine| engine.pointer(pointer));
    let mut missing = Vec::new();
    let mut add = |section, text| missing.push(line(PODMAN_FILE_OF_OURS, Some(section), text));
    if let Some(socket) = socket.map(|socket| json!(socket.to_string_lossy())) {
        if setting("/volume_plugin_timeout").is_none() {
            add("[engine]", format!("volume_plugin_timeout = {PODMAN_TIMEOUT_SECONDS}"));
        }
        if setting("/volume_plugins/nodeplug") != Some(&socket) {
            add("[engine.volume_plugins]", format!("nodeplug = {socket}"));
        }
    }
    if setting("/runtimes/nodeplug").is_none() {
        add("[engine.runtimes]", format!("nodeplug = [{}]", json!(runtime.to_string_lossy())));
    }
    missing
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(missing: Vec<MissingLine>) -> Vec<String> {
        missing.into_iter().map(|missing| missing.line).collect()
    }

    #[test]
    fn dockers_configuration() {
        let cases: [(&str, &[&str]); 3] = [
            ("", &[r#""runtimes": {"nodeplug": {"path": "/r"}}"#]),
            (r#"{"runtimes": {"nvidia": {}}}"#, &[r#""nodeplug": {"path": "/r"}"#]),
            ("\u{feff}{\"runtimes\":\r\n {\"nodeplug\": {\"path\": \"/elsewhere\"}}}", &[]),
        ];
        for (config, want) in cases {
            assert_eq!(lines(docker_lacks(config, "/r".as_ref(), None)), want, "{config}");
        }
    }

    #[test]
    fn podmans_configuration() {
        const SHIPPED: &str = include_str!("../../../packaging/engines/podman.conf");
        let socket = format!("nodeplug = \"{DOCKER_SOCKET}\"");
        let cases: [(&[&str], &[&str]); 4] = [
            (
                &["[engine.runtimes]\n# nodeplug = []"],
                &["volume_plugin_timeout = 120", &socket, "nodeplug = [\"/r\"]"],
            ),
            (&["not toml", SHIPPED, "[engine]\nruntime = 'runc'"], &[]),
            (&[&SHIPPED.replace('\n', "\r\n")], &[]),
            (&[SHIPPED, "engine.volume_plugins.nodeplug = '/old.sock'"], &[&socket]),
        ];
        for (configs, want) in cases {
            let missing = podman_lacks(
                configs.iter().map(ToString::to_string),
                "/r".as_ref(),
                Some(DOCKER_SOCKET.as_ref()),
            );
            assert_eq!(lines(missing), want, "{configs:?}");
        }
    }
}
