//! A GPU emulator for tests. It compiles the kernels' own source for the CPU, against another
//! `machine.cuh`, and computes each matmul from the descriptors that cuBLASLt would be given.
#![allow(unsafe_code)]

mod cudnn;

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    fs,
    path::Path,
    process::Command,
    ptr, slice,
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use half::bf16;
use libloading::Library;

use super::{
    CollectiveCall, Driver, GpuProperties, KernelModule, Launch, Matmul, Memcpy, Step, Transfer,
    View,
    cudnn::{Call, is_supported},
    matmul::ColumnMajor,
};
use ft_graph::Collective;

/// Runs a collective on host memory, in place of NCCL.
pub type Transport = Box<dyn Fn(Collective, DType, &[u8], &mut [u8]) -> Result<()> + Send>;

/// A GPU of this compute capability, with the shared memory that NVIDIA gives for it.
pub fn chip(capability: u32) -> GpuProperties {
    let kibibytes = match capability {
        80 => 163,
        86 | 89 | 120 => 99,
        _ => 227,
    };
    GpuProperties {
        name: format!("emulated sm_{capability}"),
        capability,
        multiprocessors: 2,
        shared_bytes: kibibytes << 10,
    }
}

thread_local! {
    static TRACE: RefCell<Option<Vec<Step>>> = const { RefCell::new(None) };
}

/// The steps that emulators on this thread execute while `run` runs.
pub fn trace(run: impl FnOnce() -> Result<()>) -> Result<Vec<Step>> {
    TRACE.set(Some(Vec::new()));
    let ran = run();
    ran.and(Ok(TRACE.take().unwrap_or_default()))
}

pub struct Emulator {
    chip: GpuProperties,
    pub transport: Option<Transport>,
    /// The name of a kernel whose launches are skipped, to simulate a faulty kernel, or "cuDNN".
    pub sabotaged: Option<&'static str>,
    /// Which graphs the stand-in for cuDNN accepts.
    pub cudnn_accepts: fn(&Call) -> bool,
    pub cudnn_calls: usize,
    /// The time spent in collectives. None overlaps with anything here.
    waited: Duration,
    /// The address and size of each copy to the host.
    pub downloads: RefCell<Vec<(u64, usize)>>,
    /// Transfers that have started. Each runs only when it is awaited, the latest moment allowed, which
    /// exposes a missing wait.
    started: HashMap<usize, Transfer>,
    host_memory: Vec<u8>,
}

impl Emulator {
    pub fn new(capability: u32) -> Self {
        Self {
            chip: chip(capability),
            transport: None,
            sabotaged: None,
            cudnn_accepts: |_| true,
            cudnn_calls: 0,
            waited: Duration::ZERO,
            downloads: RefCell::default(),
            started: HashMap::new(),
            host_memory: Vec::new(),
        }
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        ensure!(
            KernelModule::all(&self.chip).contains(&launch.module),
            "{:?} was not compiled",
            launch.module
        );
        ensure!(
            launch.shared_bytes as usize <= self.chip.shared_bytes && launch.argument.len() <= 4096
        );
        if self.sabotaged == Some(launch.kernel) {
            return Ok(());
        }
        let shape = [
            launch.grid,
            launch.block,
            [launch.shared_bytes, launch.argument.len() as u32],
        ];
        let argument: Vec<u64> = bytemuck::pod_collect_to_vec(&launch.argument);
        let library = library(launch.module, self.chip.capability == 90)?;
        // SAFETY: every kernel's entry point has this signature, and checks the size of its argument.
        unsafe {
            library.get::<unsafe extern "C" fn(*const u64, *const u32)>(launch.kernel)?(
                argument.as_ptr(),
                shape.as_ptr().cast(),
            )
        };
        Ok(())
    }

    fn call(
        &self,
        &CollectiveCall {
            collective,
            from,
            to,
        }: &CollectiveCall,
    ) -> Result<()> {
        let (transport, input) = (
            self.transport
                .as_ref()
                .context("the emulator has no transport for collectives")?,
            bytes(from).to_vec(),
        );
        transport(collective, from.dtype, &input, bytes(to))
    }
}

/// A module as a shared library, which is compiled once and cached beside the test binary.
fn library(module: KernelModule, has_wgmma: bool) -> Result<&'static Library> {
    static LOADED: LazyLock<Mutex<HashMap<(KernelModule, bool), &'static Library>>> =
        LazyLock::new(Mutex::default);
    let key = (
        module,
        has_wgmma
            && matches!(
                module,
                KernelModule::AttentionTiles(_) | KernelModule::AttentionWide
            ),
    );
    let mut loaded = LOADED.lock().unwrap();
    if let Some(library) = loaded.get(&key) {
        return Ok(library);
    }
    let text = format!("#define HAS_WGMMA {}\n{}", u8::from(key.1), module.text());
    let own = [
        ("machine.cuh", include_str!("machine.cuh")),
        ("module.cpp", &text),
    ];
    let files = [&Vec::from_iter(KernelModule::files())[..], &own].concat();
    let path = std::env::current_exe()?.with_file_name(format!(
        "emulated-{}.so",
        blake3::hash(format!("{files:?}").as_bytes())
    ));
    if !path.exists() {
        compile(&files, &path)?;
    }
    // SAFETY: the library runs no initialisers when it is loaded.
    Ok(loaded
        .entry(key)
        .or_insert(Box::leak(Box::new(unsafe { Library::new(&path) }?))))
}

fn compile(files: &[(&str, &str)], library: &Path) -> Result<()> {
    let folder = tempfile::tempdir_in(library.with_file_name(""))?;
    files
        .iter()
        .try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
    // With `_FORTIFY_SOURCE`, `longjmp` would refuse to jump between the fibers' stacks.
    let flags = "-std=c++17 -O2 -U_FORTIFY_SOURCE -fno-strict-aliasing -fno-gnu-unique -Wl,-Bsymbolic -shared -fPIC module.cpp -o module.so";
    let status = Command::new("g++")
        .args(flags.split(' '))
        .current_dir(&folder)
        .status()
        .context("cannot run g++")?;
    ensure!(status.success(), "a kernel does not compile");
    Ok(fs::rename(folder.path().join("module.so"), library)?)
}

fn bytes<'a>(view: View) -> &'a mut [u8] {
    assert!(view.is_dense());
    // SAFETY: the backend keeps what a step names alive, and one step runs at a time.
    unsafe { slice::from_raw_parts_mut(view.address as *mut u8, view.bytes(view.elements())) }
}

fn copy(&Memcpy { from, to }: &Memcpy) {
    assert!(from.dtype == to.dtype && from.elements() == to.elements());
    if from.is_dense() && to.is_dense() {
        return bytes(to).copy_from_slice(bytes(from));
    }
    assert!(
        from.stride >= from.columns,
        "the copy engine takes no pitch below the width"
    );
    for row in 0..from.rows {
        bytes(to.slice_rows(row..row + 1)).copy_from_slice(bytes(from.slice_rows(row..row + 1)));
    }
}

/// One column of a BLAS matrix.
fn column(matrix: ColumnMajor, address: u64, index: usize) -> View {
    let start = address + (index * matrix.leading * matrix.dtype.size_in_bytes()) as u64;
    assert!(matrix.leading >= matrix.rows && start.is_multiple_of(matrix.alignment.into()));
    View::dense(start, matrix.dtype, 1, matrix.rows)
}

fn read(matrix: ColumnMajor, address: u64) -> Result<Tensor> {
    let columns = (0..matrix.columns).flat_map(|index| &*bytes(column(matrix, address, index)));
    let dims = [matrix.columns, matrix.rows];
    Ok(Tensor::from_raw_buffer(
        &Vec::from_iter(columns.copied()),
        matrix.dtype,
        &dims,
        &Device::Cpu,
    )?
    .to_dtype(DType::F32)?
    .t()?)
}

fn multiply(matmul: &Matmul) -> Result<()> {
    let (problem, addresses) = matmul.by_columns();
    let [a, b, c, d] = problem.matrices;
    let is_supported = match a.dtype {
        DType::U8 | DType::F8E4M3 => {
            let sums = if a.dtype == DType::U8 {
                DType::I32
            } else {
                DType::F32
            };
            let is_aligned = [a, b, d]
                .iter()
                .all(|matrix| matrix.alignment >= 16 && matrix.rows % 16 == 0);
            d.dtype == sums && problem.transposed == [true, false] && is_aligned
        }
        dtype => [dtype, DType::F32].contains(&d.dtype),
    };
    ensure!(
        a.dtype == b.dtype && c.dtype == d.dtype && is_supported,
        "cuBLASLt has no such matmul"
    );
    let factor = |index: usize| {
        let mut matrix = read(problem.matrices[index], addresses[index])?;
        if a.dtype == DType::U8 {
            matrix = (&matrix - (matrix.ge(128.0)?.to_dtype(DType::F32)? * 256.0)?)?;
        }
        anyhow::Ok(if problem.transposed[index] {
            matrix.t()?
        } else {
            matrix
        })
    };
    let mut sum = (factor(0)?.matmul(&factor(1)?)? * f64::from(matmul.scale))?;
    if problem.has_addend {
        sum = (sum + read(c, addresses[2])?)?;
    }
    if let Some(bias) = matmul.bias {
        sum = sum.broadcast_add(&read(
            ColumnMajor {
                columns: 1,
                alignment: 1,
                ..d
            },
            bias.address,
        )?)?;
    }
    ensure!(sum.dims() == [d.rows, d.columns]);
    for (index, values) in sum.t()?.to_vec2::<f32>()?.into_iter().enumerate() {
        let rounded: Vec<bf16> = values.iter().copied().map(bf16::from_f32).collect();
        let whole = Vec::from_iter(values.iter().map(|&sum| sum as i32));
        let values = match d.dtype {
            DType::BF16 => bytemuck::cast_slice(&rounded),
            DType::I32 => bytemuck::cast_slice(&whole),
            _ => bytemuck::cast_slice(&values),
        };
        bytes(column(d, addresses[3], index)).copy_from_slice(values);
    }
    Ok(())
}

impl Driver for Emulator {
    type Recording = Vec<Step>;

    fn chip(&self) -> &GpuProperties {
        &self.chip
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(8 << 30)
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let start: *const u8 = match &*storage {
            Storage::Cpu(CpuStorage::U8(data)) => data.as_ptr(),
            Storage::Cpu(CpuStorage::U32(data)) => data.as_ptr().cast(),
            Storage::Cpu(CpuStorage::BF16(data)) => data.as_ptr().cast(),
            Storage::Cpu(CpuStorage::F32(data)) => data.as_ptr().cast(),
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        };
        Ok(
            (start.expose_provenance() + layout.start_offset() * tensor.dtype().size_in_bytes())
                as u64,
        )
    }

    fn pin_host_memory(&mut self, bytes: usize) -> Result<u64> {
        self.host_memory = vec![u8::MAX; bytes];
        Ok(self.host_memory.as_mut_ptr().expose_provenance() as u64)
    }

    fn upload(&mut self, bytes: &[u8], to: u64) -> Result<()> {
        // SAFETY: the backend has allocated room at `to`.
        unsafe { ptr::copy(bytes.as_ptr(), to as *mut u8, bytes.len()) };
        Ok(())
    }

    fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the backend holds that many bytes at `from`.
        unsafe { ptr::copy(from as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        self.downloads.borrow_mut().push((from, bytes.len()));
        Ok(())
    }

    fn has_cudnn(&self) -> bool {
        is_supported(&self.chip)
    }

    fn prepare(&mut self, call: &Call) -> bool {
        (self.cudnn_accepts)(call)
    }

    fn issue(&mut self, steps: &[Step]) -> Result<()> {
        TRACE.with_borrow_mut(|trace| trace.iter_mut().for_each(|it| it.extend_from_slice(steps)));
        for step in steps {
            match step {
                Step::Launch(launch) => self.launch(launch)?,
                Step::Matmul(matmul) => multiply(matmul)?,
                Step::Cudnn(_) if self.sabotaged == Some("cuDNN") => {}
                Step::Cudnn(call) => {
                    ensure!(self.prepare(call), "cuDNN refused this graph");
                    self.cudnn_calls += 1;
                    cudnn::execute(call)?
                }
                Step::Memcpy(memcpy) => copy(memcpy),
                Step::Zero(view) => bytes(*view).fill(0),
                Step::Start(number, transfer) => {
                    drop(self.started.insert(*number, transfer.clone()))
                }
                Step::Await(number) => match self
                    .started
                    .remove(number)
                    .context("a transfer never started")?
                {
                    Transfer::Host(memcpy) => copy(&memcpy),
                    Transfer::Ranks(calls) => {
                        let started = Instant::now();
                        calls.iter().try_for_each(|call| self.call(call))?;
                        self.waited += started.elapsed();
                    }
                },
            }
        }
        Ok(())
    }

    fn record(&mut self, steps: &[Step]) -> Result<Vec<Step>> {
        let mut started = HashSet::new();
        for step in steps {
            match step {
                Step::Cudnn(_) | Step::Start(_, Transfer::Ranks(_)) => {
                    bail!("{step:?} cannot be recorded")
                }
                Step::Start(number, _) => _ = started.insert(number),
                Step::Await(number) => ensure!(
                    started.remove(number),
                    "a CUDA graph cannot wait for work outside it"
                ),
                _ => {}
            }
        }
        ensure!(
            started.is_empty(),
            "a CUDA graph must await every stream that it uses"
        );
        Ok(steps.to_vec())
    }

    fn replay(&mut self, recording: &Vec<Step>) -> Result<()> {
        self.issue(recording)
    }

    fn time(&mut self, runs: &[&[Step]]) -> Result<Vec<Duration>> {
        let time = |steps: &&[Step]| {
            let started = Instant::now();
            self.issue(steps).map(|()| started.elapsed())
        };
        runs.iter().map(time).collect()
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn collective_wait(&self) -> Option<Duration> {
        self.transport.as_ref().map(|_| self.waited)
    }
}
