//! The calls that hand a plugin's devices out. Each blocks until its answer, its timeout or a cancellation.

use std::time::Duration;

use super::PluginOptions;
use crate::base::threads::Cancel;
use crate::rpc::protos::device_plugin::{
    ALLOCATE, AllocateRequest, ContainerAllocateRequest, ContainerAllocateResponse,
    ContainerPreferredAllocationRequest, GET_PREFERRED_ALLOCATION, PRE_START_CONTAINER,
    PreStartContainerRequest, PreferredAllocationRequest,
};
use crate::rpc::{CallError, Connection};
use crate::telemetry::metrics::{self, Sample};

/// The plugin that serves a resource.
#[derive(Clone)]
pub struct Allocator {
    pub resource: String,
    pub connection: Connection,
    pub options: PluginOptions,
}

impl Allocator {
    /// The IDs that the plugin would choose. They may be too few, too many or not among `available`.
    pub fn preferred(
        &self,
        available: Vec<String>,
        required: Vec<String>,
        size: usize,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<Vec<String>, CallError> {
        let container = ContainerPreferredAllocationRequest {
            available_device_ids: available,
            must_include_device_ids: required,
            allocation_size: size.try_into().unwrap_or(i32::MAX),
            ..Default::default()
        };
        let request =
            PreferredAllocationRequest { container_requests: vec![container], ..Default::default() };
        let reply = self.connection.call(&GET_PREFERRED_ALLOCATION, &request, timeout, cancel)?;
        Ok(reply.container_responses.into_iter().next().unwrap_or_default().device_ids)
    }

    pub fn allocate(
        &self,
        device_ids: Vec<String>,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<ContainerAllocateResponse, CallError> {
        let container = ContainerAllocateRequest { device_ids, ..Default::default() };
        let request = AllocateRequest { container_requests: vec![container], ..Default::default() };
        let (reply, call) = self.connection.call_uncounted(
            &ALLOCATE,
            &request,
            timeout,
            cancel,
            Connection::MAX_PLUGIN_REPLY,
        );
        metrics::record(Sample::Allocate { resource: self.resource.clone(), call });
        let empty = || CallError::Malformed {
            method: ALLOCATE.name(),
            cause: "it has no container response".to_owned(),
        };
        reply?.container_responses.into_iter().next().ok_or_else(empty)
    }

    pub fn pre_start(
        &self,
        device_ids: Vec<String>,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<(), CallError> {
        let request = PreStartContainerRequest { device_ids, ..Default::default() };
        self.connection.call(&PRE_START_CONTAINER, &request, timeout, cancel).map(drop)
    }
}
