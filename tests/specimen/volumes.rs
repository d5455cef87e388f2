//! The specimen as a CSI driver whose controller is a process of its own. Each volume is a directory in `/storage`.

use std::fs;
use std::path::Path;

use nodeplug::rpc::Service;
use nodeplug::rpc::protos::csi::*;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

pub const STORAGE: &str = "/storage";
/// The specification gives this number to both the controller service and to its creating of volumes.
const FIRST_CAPABILITY: i32 = 1;

pub fn node(service: Service) -> Service {
    service
        .unary(&NODE_PUBLISH_VOLUME, |request| {
            fs::create_dir_all(&request.target_path).unwrap();
            mount_bind(Path::new(STORAGE).join(&request.volume_id), &request.target_path).unwrap();
            Ok(Nothing::new())
        })
        .unary(&NODE_UNPUBLISH_VOLUME, |request| {
            let _ = unmount(&request.path, UnmountFlags::empty());
            let _ = fs::remove_dir(&request.path);
            Ok(Nothing::new())
        })
}

pub fn controller(service: Service, name: &str) -> Service {
    let number = || Some(CapabilityNumber { number: FIRST_CAPABILITY, ..Default::default() }).into();
    let info = GetPluginInfoResponse { name: name.to_owned(), ..Default::default() };
    service
        .unary(&GET_PLUGIN_INFO, move |_| Ok(info.clone()))
        .unary(&GET_PLUGIN_CAPABILITIES, move |_| {
            let capabilities = vec![PluginCapability { service: number(), ..Default::default() }];
            Ok(GetPluginCapabilitiesResponse { capabilities, ..Default::default() })
        })
        .unary(&CONTROLLER_GET_CAPABILITIES, move |_| {
            let capabilities = vec![ServiceCapability { rpc: number(), ..Default::default() }];
            Ok(CapabilitiesResponse { capabilities, ..Default::default() })
        })
        .unary(&CREATE_VOLUME, |request| {
            fs::create_dir_all(Path::new(STORAGE).join(&request.name)).unwrap();
            let volume = Volume { volume_id: request.name, ..Default::default() };
            Ok(CreateVolumeResponse { volume: Some(volume).into(), ..Default::default() })
        })
        .unary(&DELETE_VOLUME, |request| {
            let _ = fs::remove_dir_all(Path::new(STORAGE).join(&request.volume_id));
            Ok(Nothing::new())
        })
}
