//! The [`Driver`] for a real GPU, on Candle's CUDA device and the CUDA driver API.
//!
//! Steps hold raw device addresses. The backend that builds them keeps the tensors behind those addresses
//! alive, and the safety of the calls here depends on that.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::{CString, c_void},
    ptr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::{DType, Device, Storage, Tensor};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaGraph, CudaStream, DevicePtr, PinnedHostSlice, result,
    sys::{self, CUdevice_attribute as Attribute},
};
use half::bf16;
use rayon::prelude::*;

use super::{
    CollectiveCall, CollectiveTransport, Driver, GpuProperties, KernelModule, Launch, Memcpy, Step,
    Transfer, View,
    blas::Blas,
    compiler,
    cudnn::{self, Cudnn},
    nvrtc::Nvrtc,
    staging::Staging,
    transfers::{Transfers, between, timestamp},
};
use ft_graph::{Collective, CollectiveKind, Mesh};

pub struct Cuda {
    /// cuDNN, or the reason that it is not used. It is dropped first, while its stream is alive.
    cudnn: Result<Cudnn>,
    chip: GpuProperties,
    device: Device,
    /// Candle's stream, on which every step but a transfer runs.
    main: Arc<CudaStream>,
    transfers: Transfers,
    blas: Blas,
    staging: Staging,
    modules: HashMap<KernelModule, sys::CUmodule>,
    kernels: HashMap<(KernelModule, &'static str), sys::CUfunction>,
    host_memory: Option<PinnedHostSlice<u8>>,
}

// SAFETY: the handles belong to the context, which each call binds to its thread.
unsafe impl Send for Cuda {}

/// A captured CUDA graph, or `None` if the steps were empty.
pub struct Recording(Option<CudaGraph>);

// SAFETY: a graph may be used on any thread, one at a time, and only `&mut Cuda` launches it.
unsafe impl Send for Recording {}

impl Cuda {
    /// How many GPUs this process can use.
    pub fn count() -> Result<usize> {
        Ok(CudaContext::device_count()? as usize)
    }

    /// Opens a GPU as a Candle device, and checks that this build can run on it.
    pub fn open(ordinal: usize) -> Result<(Device, GpuProperties)> {
        let device = Device::new_cuda_with_stream(ordinal)
            .with_context(|| format!("cannot use GPU {ordinal}"))?;
        let context = device.as_cuda_device()?.cuda_stream().context().clone();
        // SAFETY: no tensor exists yet, and this driver orders every use on another stream with its own
        // events.
        unsafe { context.disable_event_tracking() };
        let (major, minor) = context.compute_capability()?;
        let chip = GpuProperties {
            name: context.name()?,
            capability: (10 * major + minor) as u32,
            multiprocessors: context
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            shared_bytes: context
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
        };
        let GpuProperties {
            name, capability, ..
        } = &chip;
        ensure!(
            *capability >= 80,
            "the {name} has no bf16: ft needs an Ampere GPU or a later one. Set backend=cpu"
        );
        // Candle's own kernels are compiled into the binary for one compute capability, so try one now.
        Tensor::zeros(1, DType::F32, &device)?.exp().with_context(|| {
            format!("this build of ft cannot run on the {name}: build it with CUDA_COMPUTE_CAP={capability}, and with a CUDA toolkit no newer than the driver")
        })?;
        Ok((device, chip))
    }

    /// Opens a GPU and loads the kernels, compiling any that are not in the cache.
    pub fn new(ordinal: usize, wants_cudnn: bool) -> Result<Self> {
        let (device, chip) = Self::open(ordinal)?;
        let main = device.as_cuda_device()?.cuda_stream();
        let compile = |module| Ok((module, compiler::cubin(module, chip.capability)?));
        let cubins: Vec<_> = KernelModule::all(&chip)
            .into_par_iter()
            .map(compile)
            .collect::<Result<_>>()?;
        let load = |(module, cubin): (KernelModule, Vec<u8>)| {
            // SAFETY: the bytes are a complete cubin that NVRTC compiled for this GPU.
            Ok((module, unsafe {
                result::module::load_data(cubin.as_ptr().cast())
            }?))
        };
        let cuda_major = Nvrtc::LINKED.version()?.0 as usize;
        Ok(Self {
            modules: cubins.into_iter().map(load).collect::<Result<_>>()?,
            cudnn: match (wants_cudnn, cudnn::is_supported(&chip)) {
                // SAFETY: `main` is this GPU's stream, and is dropped after cuDNN.
                (true, true) => unsafe { Cudnn::new(main.cu_stream().cast(), cuda_major) },
                (true, false) => Err(anyhow!("it is used only on Hopper and Blackwell")),
                (false, _) => Err(anyhow!("cudnn=false")),
            },
            transfers: Transfers::new(main.clone())?,
            blas: Blas::new(main.clone())?,
            staging: Staging::new(&main)?,
            kernels: HashMap::new(),
            host_memory: None,
            chip,
            device,
            main,
        })
    }

    /// Attaches the transport that runs the collectives of this mesh. Every rank must call it.
    pub fn connect(&mut self, transport: Box<dyn CollectiveTransport>, mesh: Mesh) -> Result<()> {
        self.transfers.transport = Some(transport);
        // NCCL allocates the buffers of an all-to-all only at the first one. So one is run now on each
        // group that takes gradients between nodes, before memory is planned.
        let stages = [mesh.fsdp_group(), mesh.data_group()].map(|group| mesh.stages(group));
        for group in (stages.into_iter().flatten()).filter(|&group| mesh.crosses_nodes(group)) {
            let buffers = Tensor::zeros((2, group.size), DType::F32, &self.device)?;
            let rows = View::dense(self.address(&buffers)?, DType::F32, 2, group.size);
            let kind = CollectiveKind::AllToAll;
            let call = CollectiveCall {
                collective: Collective { kind, group },
                from: rows.slice_rows(0..1),
                to: rows.slice_rows(1..2),
            };
            self.issue(&[Step::Start(0, Transfer::Ranks(vec![call])), Step::Await(0)])?;
            self.finish()?;
        }
        Ok(())
    }

    /// cuDNN's version, or the reason that it is not used.
    pub fn describe_cudnn(&self) -> String {
        (self.cudnn.as_ref()).map_or_else(|reason| format!("no cuDNN ({reason:#})"), Cudnn::version)
    }

    /// The versions of the driver, NVRTC, cuBLASLt and cuDNN, on which results may depend.
    pub fn libraries(&self) -> Result<String> {
        let ((major, minor), mut driver) = (Nvrtc::LINKED.version()?, 0);
        // SAFETY: `cuDriverGetVersion` writes one integer, and `cublasLtGetVersion` takes no arguments.
        let blas = unsafe {
            sys::cuDriverGetVersion(&raw mut driver).result()?;
            cudarc::cublaslt::sys::cublasLtGetVersion()
        };
        Ok(format!(
            "a driver for CUDA {}.{}, NVRTC {major}.{minor}, cuBLASLt {}.{}.{}, {}",
            driver / 1000,
            driver % 1000 / 10,
            blas / 10_000,
            blas / 100 % 100,
            blas % 100,
            self.describe_cudnn()
        ))
    }

    fn kernel(&mut self, launch: &Launch) -> Result<sys::CUfunction> {
        let key = (launch.module, launch.kernel);
        if let Some(&kernel) = self.kernels.get(&key) {
            return Ok(kernel);
        }
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module stays loaded until this driver is dropped.
        unsafe {
            let kernel = result::module::get_function(
                self.modules[&launch.module],
                CString::new(launch.kernel)?,
            )?;
            result::function::set_function_attribute(kernel, limit, launch.shared_bytes as i32)?;
            Ok(*self.kernels.entry(key).or_insert(kernel))
        }
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let stream = self.main.cu_stream();
        match step {
            Step::Launch(launch) => {
                let (kernel, [grid, block]) = (
                    self.kernel(launch)?,
                    [launch.grid, launch.block].map(|[x, y]| (x, y, 1)),
                );
                let argument = launch.argument.as_ptr().cast_mut().cast::<c_void>();
                // SAFETY: the argument is the kernel's struct, which the driver only reads.
                unsafe {
                    result::launch_kernel(
                        kernel,
                        grid,
                        block,
                        launch.shared_bytes,
                        stream,
                        &mut [argument],
                    )
                }
                .with_context(|| format!("cannot launch {}", launch.kernel))?;
            }
            // SAFETY: the backend keeps the matmul's operands alive.
            Step::Matmul(matmul) => unsafe { self.blas.multiply(matmul) }?,
            Step::Cudnn(call) => {
                let cudnn = self.cudnn.as_ref().ok().context("cuDNN is not loaded")?;
                // SAFETY: the backend keeps the call's tensors alive.
                unsafe { cudnn.execute(call) }.context("cuDNN failed: set cudnn=false")?
            }
            Step::Memcpy(memcpy) => copy(memcpy, &self.main)?,
            // SAFETY: the backend keeps the view alive, and zeroes only contiguous ones.
            Step::Zero(view) => unsafe {
                result::memset_d8_async(view.address, 0, view.bytes(view.elements()), stream)
            }?,
            Step::Start(number, transfer) => self.transfers.start(*number, transfer, copy)?,
            Step::Await(number) => self.transfers.join(*number)?,
        }
        Ok(())
    }

    /// Waits for an event. With other ranks it polls, so that a lost rank ends the wait.
    fn wait(&self, event: &CudaEvent) -> Result<()> {
        match &self.transfers.transport {
            Some(transport) => transport.wait(&|| Ok(event.try_is_complete()?)),
            None => Ok(event.synchronize()?),
        }
    }
}

fn copy(&Memcpy { from, to }: &Memcpy, stream: &CudaStream) -> Result<()> {
    let unified = sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED;
    let strided = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: unified,
        srcHost: ptr::null(),
        srcDevice: from.address,
        srcArray: ptr::null_mut(),
        srcPitch: from.bytes(from.stride),
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: unified,
        dstHost: ptr::null_mut(),
        dstDevice: to.address,
        dstArray: ptr::null_mut(),
        dstPitch: to.bytes(to.stride),
        WidthInBytes: from.bytes(from.columns),
        Height: from.rows,
    };
    // SAFETY: the backend keeps both views alive, and they have the same size.
    let status = unsafe {
        match from.is_dense() && to.is_dense() {
            true => sys::cuMemcpyAsync(
                to.address,
                from.address,
                from.bytes(from.elements()),
                stream.cu_stream(),
            ),
            false => sys::cuMemcpy2DAsync_v2(&raw const strided, stream.cu_stream()),
        }
    };
    Ok(status.result()?)
}

impl Driver for Cuda {
    type Recording = Recording;

    fn chip(&self) -> &GpuProperties {
        &self.chip
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn free_bytes(&self) -> Result<usize> {
        self.finish()?;
        Ok(self.main.context().mem_get_info()?.0)
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else {
            bail!("the tensor is not on the GPU")
        };
        let start = match tensor.dtype() {
            DType::U8 => storage.as_cuda_slice::<u8>()?.device_ptr(&self.main).0,
            DType::U32 => storage.as_cuda_slice::<u32>()?.device_ptr(&self.main).0,
            DType::BF16 => storage.as_cuda_slice::<bf16>()?.device_ptr(&self.main).0,
            _ => storage.as_cuda_slice::<f32>()?.device_ptr(&self.main).0,
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    fn pin_host_memory(&mut self, bytes: usize) -> Result<u64> {
        self.finish()?;
        self.host_memory = None;
        // SAFETY: only the device reads the uninitialised buffer, and only where it has written.
        let memory = unsafe { self.main.context().alloc_pinned(bytes) };
        let memory = memory
            .context("there is too little host memory to offload to: set remat_policy=full")?;
        Ok(self.host_memory.insert(memory).as_mut_ptr()?.addr() as u64)
    }

    fn load(&mut self, bytes: &[u8], to: u64) -> Result<()> {
        // SAFETY: the backend has allocated room at `to`, and CUDA reads pageable memory before the call
        // returns.
        Ok(unsafe { result::memcpy_htod_async(to, bytes, self.main.cu_stream()) }?)
    }

    fn upload(&mut self, bytes: &[u8], to: u64) -> Result<()> {
        if let Some(backlog) = self.staging.backlog() {
            self.wait(backlog)?;
        }
        // SAFETY: the backend has allocated room at `to`, and the backlog was awaited above.
        unsafe { self.staging.upload(bytes, to, &self.main) }
    }

    fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        self.main.context().bind_to_thread()?;
        // SAFETY: the backend holds that many bytes at `from`, and the copy is synchronous.
        Ok(unsafe { result::memcpy_dtoh_sync(bytes, from) }?)
    }

    fn has_cudnn(&self) -> bool {
        self.cudnn.is_ok()
    }

    fn prepare(&mut self, call: &cudnn::Call) -> bool {
        let is_bound = self.main.context().bind_to_thread().is_ok();
        is_bound && self.cudnn.as_mut().is_ok_and(|cudnn| cudnn.prepare(call))
    }

    fn issue(&mut self, steps: &[Step]) -> Result<()> {
        self.main.context().bind_to_thread()?;
        steps.iter().try_for_each(|step| self.step(step))
    }

    fn record(&mut self, steps: &[Step]) -> Result<Recording> {
        self.main
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let issued = self.issue(steps);
        let graph = self.main.end_capture(
            sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY,
        );
        issued.and(Ok(Recording(graph?)))
    }

    fn replay(&mut self, recording: &Recording) -> Result<()> {
        Ok(recording.0.iter().try_for_each(CudaGraph::launch)?)
    }

    fn time(&mut self, runs: &[&[Step]]) -> Result<Vec<Duration>> {
        let mut marks = vec![timestamp(&self.main)?];
        for steps in runs {
            self.issue(steps)?;
            marks.push(timestamp(&self.main)?);
        }
        self.finish()?;
        marks.array_windows().map(between).collect()
    }

    fn finish(&self) -> Result<()> {
        self.wait(&self.main.record_event(None)?)?;
        // CUDA's memory pool releases freed memory only when the stream itself is synchronised.
        self.main.synchronize()?;
        self.transfers.count_waits()
    }

    fn collective_wait(&self) -> Option<Duration> {
        self.transfers.waited()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        _ = self.finish();
        for &module in self.modules.values() {
            // SAFETY: nothing is running, and nothing will be launched again.
            _ = unsafe { result::module::unload(module) };
        }
    }
}
