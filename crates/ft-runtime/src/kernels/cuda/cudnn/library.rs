//! cuDNN on a real GPU: its handle, and the execution plans that it has compiled.
#![allow(unsafe_code)]

use std::{collections::HashMap, ffi::c_void, ptr};

use anyhow::{Context, Result, ensure};

use super::{
    ffi::{Api, Descriptor, Descriptors, cudnnHandle_t},
    graph::{Call, Graph},
    plan::{Target, compile, variant_pack},
};

/// cuDNN is loaded by name, from the same library path as CUDA's other libraries.
const LIBRARY: &str = "libcudnn.so.9";
/// [`LIBRARY`] only forwards calls to this one, and aborts the process if it cannot load it.
const GRAPH_LIBRARY: &str = "libcudnn_graph.so.9";
/// Hopper's deterministic backward pass needs memory quadratic in the length before 9.25.
const OLDEST_VERSION: usize = 92_500;

pub struct Cudnn {
    api: &'static Api,
    handle: cudnnHandle_t,
    /// Each graph's plan with the descriptors that it refers to, or `None` if cuDNN refused the graph.
    plans: HashMap<Graph, Option<(Descriptor, Descriptors)>>,
}

impl Cudnn {
    /// Loads cuDNN for the GPU whose context is bound to this thread, to run on a CUDA stream.
    /// It must be built for the same major version of CUDA as ft.
    ///
    /// # Safety
    ///
    /// The stream must be of that GPU, and outlive the result.
    pub unsafe fn new(stream: *mut c_void, cuda_major: usize) -> Result<Self> {
        let load = |name: &str| {
            let api = Api::load(name.as_ref()).ok();
            api.with_context(|| format!("{name} cannot be loaded from LD_LIBRARY_PATH"))
        };
        let api = load(LIBRARY)?;
        load(GRAPH_LIBRARY)?;
        // SAFETY: `cudnnGetCudartVersion` takes no arguments.
        let built_for = unsafe { (api.cudnnGetCudartVersion)() } / 1000;
        // A build for another CUDA would look for that one's cuBLASLt, and abort without it.
        ensure!(
            built_for == cuda_major,
            "{LIBRARY} is for CUDA {built_for}, not {cuda_major}"
        );
        let (api, mut handle) = (&*Box::leak(Box::new(api)), ptr::null_mut());
        ensure!(
            api.version() >= OLDEST_VERSION,
            "{} is older than {}",
            name(api.version()),
            name(OLDEST_VERSION)
        );
        // SAFETY: `cudnnCreate` writes one handle.
        api.check(unsafe { (api.cudnnCreate)(&raw mut handle) })?;
        let cudnn = Self {
            api,
            handle,
            plans: HashMap::new(),
        };
        // SAFETY: the handle is live, and the stream outlives it.
        api.check(unsafe { (api.cudnnSetStream)(handle, stream) })?;
        Ok(cudnn)
    }

    pub fn version(&self) -> String {
        name(self.api.version())
    }

    /// Compiles the call's graph unless that has been tried, and returns whether it can run.
    pub fn prepare(&mut self, call: &Call) -> bool {
        if let Some(known) = self.plans.get(&call.graph) {
            return known.is_some();
        }
        let mut descriptors = Descriptors::new(self.api);
        let plan = compile(&mut descriptors, call, Target::Present(self.handle));
        if let Err(error) = &plan
            && self.plans.values().all(Option::is_some)
        {
            log::warn!(
                "cuDNN refused a shape of attention, which ft's kernels run instead: {error:#}"
            );
        }
        let plan = plan.ok().map(|plan| (plan, descriptors));
        (self.plans.entry(call.graph.clone()).or_insert(plan)).is_some()
    }

    /// # Safety
    ///
    /// The call's addresses must stay valid until the stream has run it.
    pub unsafe fn execute(&self, call: &Call) -> Result<()> {
        let plan = self.plans.get(&call.graph).and_then(Option::as_ref);
        let (plan, _) = plan.context("a cuDNN graph was not prepared")?;
        let mut descriptors = Descriptors::new(self.api);
        let data = variant_pack(&mut descriptors, call)?;
        // SAFETY: the descriptors are live, and cuDNN reads the call's scalars before it returns.
        (self.api).check(unsafe { (self.api.cudnnBackendExecute)(self.handle, *plan, data) })
    }
}

fn name(version: usize) -> String {
    let [major, minor, patch] = [version / 10_000, version / 100 % 100, version % 100];
    format!("cuDNN {major}.{minor}.{patch}")
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        self.plans.clear();
        // SAFETY: the handle is live, and nothing refers to it any more.
        unsafe { (self.api.cudnnDestroy)(self.handle) };
    }
}
