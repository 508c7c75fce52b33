//! Collectives between GPUs, through NCCL.
//!
//! The types are cudarc's, but the functions are looked up at run time. If NCCL were linked, the binary
//! could not start on a machine that has one GPU and no NCCL.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    ffi::{CStr, c_char, c_int, c_void},
    ptr, thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use candle_core::DType;
use cudarc::nccl::sys::{
    ncclComm_t as Comm, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use libloading::Library;

use super::World;
use crate::kernels::cuda::{CollectiveCall, CollectiveTransport};
use ft_graph::{CollectiveKind, Mesh, ProcessGroup, Reduce};

/// NCCL is loaded by name, so a cluster's own build on `LD_LIBRARY_PATH` is preferred, along with its
/// network plugins.
const LIBRARY: &str = "libnccl.so.2";
const POLL: Duration = Duration::from_micros(50);
/// Defaults for NCCL's environment variables, used where the user has not set them.
const DEFAULTS: [(&str, &str); 2] = [
    // By default NCCL registers the buffers of a collective that is captured in a CUDA graph. Memory from
    // CUDA's stream-ordered pool does not meet the requirements for that, and registration can hang between
    // nodes.
    ("NCCL_GRAPH_REGISTER", "0"),
    // By default NCCL allocates a connection's buffers at its first use, which is after memory has been
    // planned.
    ("NCCL_RUNTIME_CONNECT", "0"),
];

/// An `ncclResult_t` as a plain integer, since a newer NCCL may return a value that cudarc's enum lacks.
type Status = c_int;
type ReduceFunction =
    unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, ncclRedOp_t, Comm, *mut c_void) -> Status;
type PeerFunction =
    unsafe extern "C" fn(u64, usize, ncclDataType_t, c_int, Comm, *mut c_void) -> Status;

macro_rules! functions {
    ($($name:ident: $signature:ty,)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: $signature,)*
            _library: std::mem::ManuallyDrop<Library>,
        }

        impl Api {
            fn load() -> Result<Self> {
                // SAFETY: NCCL is sound to load and is never unloaded, and the signatures are those of
                // nccl.h.
                unsafe {
                    let library = Library::new(LIBRARY).with_context(|| {
                        format!("several GPUs need NCCL: install it and put the folder of {LIBRARY} on LD_LIBRARY_PATH, or use --devices 1")
                    })?;
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: std::mem::ManuallyDrop::new(library) })
                }
            }
        }
    };
}

functions! {
    ncclGetVersion: unsafe extern "C" fn(*mut c_int) -> Status,
    ncclGetErrorString: unsafe extern "C" fn(Status) -> *const c_char,
    ncclGetLastError: unsafe extern "C" fn(Comm) -> *const c_char,
    ncclSend: PeerFunction,
    ncclRecv: PeerFunction,
    ncclGetUniqueId: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    ncclCommInitRank: unsafe extern "C" fn(*mut Comm, c_int, ncclUniqueId, c_int) -> Status,
    ncclCommGetAsyncError: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    ncclCommAbort: unsafe extern "C" fn(Comm) -> Status,
    ncclCommDestroy: unsafe extern "C" fn(Comm) -> Status,
    ncclGroupStart: unsafe extern "C" fn() -> Status,
    ncclGroupEnd: unsafe extern "C" fn() -> Status,
    ncclAllReduce: ReduceFunction,
    ncclReduceScatter: ReduceFunction,
    ncclAllGather: unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, Comm, *mut c_void) -> Status,
}

impl Api {
    fn check(&self, status: Status) -> Result<()> {
        if status == ncclResult_t::ncclSuccess as Status {
            return Ok(());
        }
        // SAFETY: both functions return strings that NCCL owns, and `ncclGetLastError` ignores its
        // argument.
        let [kind, detail] = unsafe {
            [
                (self.ncclGetErrorString)(status),
                (self.ncclGetLastError)(ptr::null_mut()),
            ]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        bail!("NCCL failed: {kind}. {detail} (NCCL_DEBUG=WARN shows more)")
    }
}

/// This rank's NCCL communicators, one for each process group that it belongs to.
pub struct Nccl {
    api: Api,
    world: World,
    /// `None` once the job has failed and the communicators have been aborted.
    communicators: RefCell<Option<BTreeMap<ProcessGroup, Comm>>>,
}

// SAFETY: a communicator may be used from any thread, one at a time.
unsafe impl Send for Nccl {}

impl Nccl {
    /// Creates the communicators for all groups of `mesh` now, so that memory planning sees what they take.
    /// Every rank must call it, on the thread that has its GPU's context.
    pub fn new(world: World, mesh: Mesh) -> Result<Self> {
        for (name, value) in DEFAULTS {
            if env::var_os(name).is_none() {
                // SAFETY: Rust's own readers of the environment hold a lock, and NCCL has no thread
                // yet. It sets variables from `nccl.conf` in the same way when it starts.
                unsafe { env::set_var(name, value) };
            }
        }
        let mut nccl = Self {
            api: Api::load()?,
            world,
            communicators: Some(BTreeMap::new()).into(),
        };
        for group in mesh.groups() {
            nccl.communicator(group)?;
        }
        Ok(nccl)
    }

    pub fn version() -> Result<String> {
        let (api, mut code) = (Api::load()?, 0);
        // SAFETY: `ncclGetVersion` writes one integer.
        api.check(unsafe { (api.ncclGetVersion)(&raw mut code) })?;
        Ok(format!(
            "NCCL {}.{}.{}",
            code / 10_000,
            code / 100 % 100,
            code % 100
        ))
    }

    /// The group's communicator, created on first use. The group's first rank makes the unique id and
    /// shares it through the world's key-value store.
    fn communicator(&mut self, group: ProcessGroup) -> Result<Comm> {
        let (api, world) = (&self.api, &self.world);
        let known = self
            .communicators
            .get_mut()
            .as_mut()
            .context("the job has failed")?;
        if let Some(&communicator) = known.get(&group) {
            return Ok(communicator);
        }
        let (index, mut id) = (
            group.index(world.rank()),
            ncclUniqueId { internal: [0; 128] },
        );
        let key = format!(
            "NCCL {group:?} from {}",
            world.rank() - index * group.stride
        );
        if index == 0 {
            // SAFETY: `ncclGetUniqueId` writes one id.
            api.check(unsafe { (api.ncclGetUniqueId)(&raw mut id) })?;
            world.store_set(&key, bytemuck::cast_slice(&id.internal))?;
        }
        id.internal = bytemuck::cast_slice(&world.store_get(&key)?).try_into()?;
        let mut communicator = ptr::null_mut();
        // SAFETY: `ncclCommInitRank` writes one handle, for the GPU whose context is bound to this thread.
        api.check(world.with_timeout(|| unsafe {
            (api.ncclCommInitRank)(
                &raw mut communicator,
                group.size as c_int,
                id,
                index as c_int,
            )
        }))?;
        known.insert(group, communicator);
        Ok(communicator)
    }

    /// Fails if the job has failed or a communicator reports an asynchronous error.
    fn poll(&self) -> Result<()> {
        if let Some(failure) = self.world.failure() {
            bail!(failure);
        }
        for &communicator in self
            .communicators
            .borrow()
            .as_ref()
            .context("the job has failed")?
            .values()
        {
            let mut status = 0;
            // SAFETY: the communicator is live, and the call writes one status.
            self.api.check(unsafe {
                (self.api.ncclCommGetAsyncError)(communicator, &raw mut status)
            })?;
            self.api.check(status)?;
        }
        Ok(())
    }

    /// Aborts the communicators, whose kernels would otherwise wait for ever for a lost rank. Each abort
    /// gets its own thread, because it blocks until the CUDA graphs that use the communicator are dropped,
    /// and the caller drops those only after this returns.
    fn abort(&self) {
        for communicator in self.take_communicators() {
            let (abort, address) = (self.api.ncclCommAbort, communicator.expose_provenance());
            // SAFETY: the communicator is live, and this thread is its only owner.
            thread::spawn(move || unsafe { abort(ptr::with_exposed_provenance_mut(address)) });
        }
    }

    fn take_communicators(&self) -> impl Iterator<Item = Comm> {
        self.communicators
            .take()
            .into_iter()
            .flat_map(BTreeMap::into_values)
    }
}

impl CollectiveTransport for Nccl {
    fn start(&mut self, calls: &[CollectiveCall], stream: usize) -> Result<()> {
        let communicators = calls
            .iter()
            .map(|call| self.communicator(call.collective.group));
        let communicators = communicators.collect::<Result<Vec<_>>>()?;
        let (api, stream) = (&self.api, stream as *mut c_void);
        let start = |(
            &CollectiveCall {
                collective,
                from,
                to,
            },
            communicator,
        ): (&CollectiveCall, Comm)| {
            let dtype = match from.dtype {
                DType::F32 => ncclDataType_t::ncclFloat32,
                DType::BF16 => ncclDataType_t::ncclBfloat16,
                DType::U32 => ncclDataType_t::ncclUint32,
                _ => ncclDataType_t::ncclUint8,
            };
            // NCCL counts the elements of the smaller buffer: an all-gather's input, or a reduce-scatter's
            // output.
            let count = from.elements().min(to.elements());
            let width = from.dtype.size_in_bytes();
            let (from, to) = (from.address, to.address);
            // SAFETY: the buffers are dense, of the sizes that the collective's shapes give, and are
            // left alone until the transfer is awaited.
            api.check(unsafe {
                match collective.kind {
                    CollectiveKind::AllToAll => {
                        let count = count / collective.group.size;
                        let calls = (0..collective.group.size).flat_map(|peer| {
                            [(api.ncclSend, from), (api.ncclRecv, to)].map(|(call, buffer)| {
                                let chunk = buffer + (peer * count * width) as u64;
                                call(chunk, count, dtype, peer as c_int, communicator, stream)
                            })
                        });
                        calls.into_iter().find(|&status| status != 0).unwrap_or(0)
                    }
                    CollectiveKind::AllGather => {
                        (api.ncclAllGather)(from, to, count, dtype, communicator, stream)
                    }
                    CollectiveKind::AllReduce(reduce) => {
                        let op = match reduce {
                            Reduce::Sum => ncclRedOp_t::ncclSum,
                            Reduce::Max => ncclRedOp_t::ncclMax,
                        };
                        (api.ncclAllReduce)(from, to, count, dtype, op, communicator, stream)
                    }
                    CollectiveKind::ReduceScatter => (api.ncclReduceScatter)(
                        from,
                        to,
                        count,
                        dtype,
                        ncclRedOp_t::ncclSum,
                        communicator,
                        stream,
                    ),
                }
            })
        };
        // SAFETY: the group that this opens is closed below, whatever happens between.
        api.check(unsafe { (api.ncclGroupStart)() })?;
        let started = calls.iter().zip(communicators).try_for_each(start);
        // SAFETY: this closes the group opened above. A connection's first use sets it up, so the call may
        // wait for other ranks.
        let ended = self.world.with_timeout(|| unsafe { (api.ncclGroupEnd)() });
        started.and(api.check(ended))
    }

    fn wait(&self, is_done: &dyn Fn() -> Result<bool>) -> Result<()> {
        let waited = self.world.with_timeout(|| {
            while self.poll().and_then(|()| is_done()).map(|done| !done)? {
                thread::sleep(POLL);
            }
            Ok(())
        });
        waited.inspect_err(|_| self.abort())
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        for communicator in self.take_communicators() {
            // SAFETY: the communicator is live, and is not used again.
            unsafe { (self.api.ncclCommDestroy)(communicator) };
        }
    }
}
