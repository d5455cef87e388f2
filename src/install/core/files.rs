//! A pod's volumes: host paths, empty directories, and files from ConfigMaps, Secrets and the downward API.

use std::path::{Component, Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::variables::resource_field;
use super::workload::Workload;
use super::{Planner, spec};
use crate::base::error::Invalid;
use crate::base::text::{check_dns_label, clipped};
use crate::install::plan::{Content, File, ObjectId, Source};
use crate::install::text::{Fact, Text};

const DEFAULT_MODE: u32 = 0o644;
const PERMISSION_BITS: u32 = 0o777;
/// Every namespace of a cluster has this ConfigMap, with the API's certificate.
const AUTHORITY_MAP: &str = "kube-root-ca.crt";
const HOST_PATH_TYPES: [&str; 8] =
    ["", "Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket", "CharDevice", "BlockDevice"];

impl Planner<'_> {
    pub(super) fn volume(&mut self, workload: &Workload, name: &str) -> Result<Source, Invalid> {
        check_dns_label("volume name", name)?;
        let content = workload.volumes.get(name);
        let content = content
            .ok_or_else(|| Invalid("a container mounts it, but the pod has no such volume; add it".into()))?;
        let (volume, unused): (spec::Volume, _) = spec::read(content)?;
        if let Some(kind) = unused.iter().find(|field| !field.contains('.')) {
            return Err(Invalid(format!(
                "a plugin cannot have a volume of the kind {kind}; use a hostPath, or leave its containers out with --without"
            )));
        }
        let unused: Vec<_> = unused.iter().map(|field| format!("volumes.{name}.{field}")).collect();
        self.leave_out_fields(&unused, &workload.id.name);

        if let Some(host_path) = volume.host_path {
            return self.host_path(host_path);
        }
        let projected = match volume {
            spec::Volume { projected: Some(projected), .. } => projected,
            spec::Volume { config_map: None, secret: None, downward_api: None, empty_dir, .. } => {
                return Ok(Source::EmptyDir { in_memory: empty_dir.medium == "Memory" });
            }
            spec::Volume { config_map, secret, downward_api, .. } => {
                let only =
                    spec::ProjectedSource { config_map, secret, downward_api, service_account_token: None };
                spec::Projected { sources: vec![only], default_mode: None }
            }
        };
        let mut files = Vec::new();
        for source in &projected.sources {
            files.extend(self.files_of(source, projected.default_mode.unwrap_or(DEFAULT_MODE), workload)?);
        }
        Ok(Source::Files(files))
    }

    fn host_path(&self, spec::HostPath { path, kind }: spec::HostPath) -> Result<Source, Invalid> {
        if !HOST_PATH_TYPES.contains(&kind.as_str()) {
            let known = HOST_PATH_TYPES[1..].join(", ");
            return Err(Invalid(format!("the type {:?} is not known; use one of {known}", clipped(&kind))));
        }
        if !path.starts_with('/') {
            return Err(Invalid(format!("the path {:?} is not absolute; begin it with /", clipped(&path))));
        }
        Ok(Source::HostPath { path: absolute_path(&self.rerooted(&path))?, kind })
    }

    fn files_of(
        &mut self,
        source: &spec::ProjectedSource,
        mode: u32,
        workload: &Workload,
    ) -> Result<Vec<File>, Invalid> {
        let mut files = Vec::new();
        for (kind, projection) in [("ConfigMap", &source.config_map), ("Secret", &source.secret)] {
            if let Some(projection) = projection {
                let id = ObjectId::new(kind, &workload.id.namespace, &projection.name);
                files.extend(self.files_of_object(
                    &id,
                    projection,
                    projection.default_mode.unwrap_or(mode),
                )?);
            }
        }
        if let Some(projection) = &source.downward_api {
            for item in &projection.items {
                let text = match (&item.field_ref, &item.resource_field_ref) {
                    (Some(field), _) => self.field(field, workload)?,
                    (_, Some(field)) => resource_field(field, workload, None, self.machine)?,
                    _ => return Err(Invalid("an item of downwardAPI has no fieldRef; add one".into())),
                };
                files.push(file(
                    &item.path,
                    item.mode.or(projection.default_mode).unwrap_or(mode),
                    Content::Text(text),
                )?);
            }
        }
        match &source.service_account_token {
            // The API's token must not be sent to another service.
            Some(token) if !token.audience.is_empty() => {
                let reason =
                    format!("the built-in API makes no token for the audience {}", clipped(&token.audience));
                self.leave_out_part("Field", "serviceAccountToken", &workload.id.name, &reason);
            }
            Some(token) => files.push(file(&token.path, mode, Content::Text(Text::fact(Fact::ApiToken)))?),
            None => {}
        }
        Ok(files)
    }

    fn files_of_object(
        &mut self,
        id: &ObjectId,
        projection: &spec::Projection,
        mode: u32,
    ) -> Result<Vec<File>, Invalid> {
        if id.kind == "ConfigMap" && id.name == AUTHORITY_MAP {
            let path = projection.items.first().map_or("ca.crt", |item| &item.path);
            return Ok(vec![file(path, mode, Content::Text(Text::fact(Fact::ApiCertificate)))?]);
        }
        let Some(data) = self.data(id, projection.optional)? else { return Ok(Vec::new()) };
        let content =
            |bytes| Content::Bytes { base64: STANDARD.encode(bytes), is_secret: id.kind == "Secret" };
        if projection.items.is_empty() {
            return data.iter().map(|(key, bytes)| file(key, mode, content(bytes))).collect();
        }
        let mut files = Vec::new();
        for item in &projection.items {
            match data.get(&item.key) {
                Some(bytes) => {
                    self.count(bytes.len())?;
                    files.push(file(&item.path, item.mode.unwrap_or(mode), content(bytes))?);
                }
                None if projection.optional => {}
                None => self.note_missing_key(id, &item.key),
            }
        }
        Ok(files)
    }
}

/// The files by which a client in a pod finds the API.
pub fn account_files(namespace: &str) -> Source {
    let files = [
        ("token", Text::fact(Fact::ApiToken)),
        ("ca.crt", Text::fact(Fact::ApiCertificate)),
        ("namespace", Text::plain(namespace)),
    ];
    Source::Files(
        files
            .map(|(name, text)| File { path: name.into(), mode: DEFAULT_MODE, content: Content::Text(text) })
            .into(),
    )
}

fn file(path: &str, mode: u32, content: Content) -> Result<File, Invalid> {
    let path = relative_path(path)?;
    if path.as_os_str().is_empty() {
        return Err(Invalid("one of its files has no path; give it one".into()));
    }
    Ok(File { path, mode: mode & PERMISSION_BITS, content })
}

/// Returns a path that stays below whatever it is joined to.
pub fn relative_path(path: &str) -> Result<PathBuf, Invalid> {
    let components = Path::new(path).components().filter(|component| *component != Component::CurDir);
    let stays_below = components.clone().all(|component| matches!(component, Component::Normal(_)));
    if !stays_below || path.contains(char::is_control) {
        return Err(Invalid(format!(
            "the path {:?} is not valid here; write it without '..', control characters and a leading '/'",
            clipped(path)
        )));
    }
    Ok(components.collect())
}

pub fn absolute_path(path: &str) -> Result<PathBuf, Invalid> {
    Ok(Path::new("/").join(relative_path(path.trim_start_matches('/'))?))
}
