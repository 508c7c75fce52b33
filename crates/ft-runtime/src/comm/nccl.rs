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

use super::World;
use crate::{
    dynamic_library::dynamic_library,
    kernels::cuda::{CollectiveCall, CollectiveTransport},
};
use ft_graph::{CollectiveKind, Mesh, ProcessGroup, Reduce};

/// NCCL is loaded by name, so a cluster's own build on `LD_LIBRARY_PATH` is preferred, along with its
/// network plugins.
const LIBRARY: &str = "libnccl.so.2";
const POLL: Duration = Duration::from_micros(50);
/// From NCCL 2.26, this variable makes it safe for communicators to run at once on different streams,
/// provided that all ranks launch in one order. They do, since they run the same programs.
const LAUNCH_ORDER: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";
/// Defaults for NCCL's environment variables, used where the user has not set them.
const DEFAULTS: [(&str, &str); 2] = [
    (LAUNCH_ORDER, "1"),
    // By default NCCL allocates a connection's buffers at its first use, which is after memory has been
    // planned.
    ("NCCL_RUNTIME_CONNECT", "0"),
];

/// An `ncclResult_t` as a plain integer, since a newer NCCL may return a value that cudarc's enum lacks.
type Status = c_int;
type Stream = *mut c_void;

dynamic_library! {
    Api {
        fn ncclGetVersion(*mut c_int) -> Status;
        fn ncclGetErrorString(Status) -> *const c_char;
        fn ncclGetLastError(Comm) -> *const c_char;
        fn ncclGetUniqueId(*mut ncclUniqueId) -> Status;
        fn ncclCommInitRank(*mut Comm, c_int, ncclUniqueId, c_int) -> Status;
        fn ncclCommGetAsyncError(Comm, *mut Status) -> Status;
        fn ncclCommAbort(Comm) -> Status;
        fn ncclCommDestroy(Comm) -> Status;
        fn ncclGroupStart() -> Status;
        fn ncclGroupEnd() -> Status;
        fn ncclAllReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, Comm, Stream) -> Status;
        fn ncclReduceScatter(u64, u64, usize, ncclDataType_t, ncclRedOp_t, Comm, Stream) -> Status;
        fn ncclAllGather(u64, u64, usize, ncclDataType_t, Comm, Stream) -> Status;
        fn ncclSend(u64, usize, ncclDataType_t, c_int, Comm, Stream) -> Status;
        fn ncclRecv(u64, usize, ncclDataType_t, c_int, Comm, Stream) -> Status;
    }
}

impl Api {
    fn find() -> Result<Self> {
        Self::load(LIBRARY.as_ref()).with_context(|| {
            format!("several GPUs need NCCL: install it and put the folder of {LIBRARY} on LD_LIBRARY_PATH, or use --devices 1")
        })
    }

    /// The version as `major * 10000 + minor * 100 + patch`.
    fn version(&self) -> Result<c_int> {
        let mut code = 0;
        // SAFETY: `ncclGetVersion` writes one integer.
        self.check(unsafe { (self.ncclGetVersion)(&raw mut code) })?;
        Ok(code)
    }

    /// Adds a collective to the open group of calls.
    ///
    /// # Safety
    ///
    /// The buffers must be dense, of the sizes that the collective's shapes give, and be left alone until
    /// the stream has run it.
    unsafe fn enqueue(&self, call: &CollectiveCall, comm: Comm, stream: Stream) -> Result<()> {
        let dtype = match call.from.dtype {
            DType::F32 => ncclDataType_t::ncclFloat32,
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            DType::U32 => ncclDataType_t::ncclUint32,
            _ => ncclDataType_t::ncclUint8,
        };
        // NCCL counts the elements of the smaller buffer: an all-gather's input, or a reduce-scatter's
        // output.
        let count = call.from.elements().min(call.to.elements());
        let (from, to, sum) = (call.from.address, call.to.address, ncclRedOp_t::ncclSum);
        // SAFETY: the caller vouches for the buffers, and an all-to-all's chunks lie within them.
        unsafe {
            match call.collective.kind {
                CollectiveKind::AllGather => {
                    self.check((self.ncclAllGather)(from, to, count, dtype, comm, stream))
                }
                CollectiveKind::ReduceScatter => self.check((self.ncclReduceScatter)(
                    from, to, count, dtype, sum, comm, stream,
                )),
                CollectiveKind::AllReduce(reduce) => {
                    let op = match reduce {
                        Reduce::Sum => sum,
                        Reduce::Max => ncclRedOp_t::ncclMax,
                    };
                    self.check((self.ncclAllReduce)(
                        from, to, count, dtype, op, comm, stream,
                    ))
                }
                // NCCL has no all-to-all before 2.28, and runs a group of sends and receives as one.
                CollectiveKind::AllToAll => {
                    let ranks = call.collective.group.size;
                    (0..ranks).try_for_each(|peer| {
                        let (count, rank) = (count / ranks, peer as c_int);
                        let offset = call.from.bytes(peer * count) as u64;
                        self.check((self.ncclSend)(
                            from + offset,
                            count,
                            dtype,
                            rank,
                            comm,
                            stream,
                        ))?;
                        self.check((self.ncclRecv)(
                            to + offset,
                            count,
                            dtype,
                            rank,
                            comm,
                            stream,
                        ))
                    })
                }
            }
        }
    }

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
    /// Whether NCCL keeps the launches of all communicators in the host's order.
    orders_launches: bool,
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
        let api = Api::find()?;
        let is_ordered = env::var_os(LAUNCH_ORDER).is_some_and(|value| value == "1");
        let mut nccl = Self {
            orders_launches: is_ordered && api.version()? >= 22_600,
            api,
            world,
            communicators: Some(BTreeMap::new()).into(),
        };
        for group in mesh.groups() {
            nccl.communicator(group)?;
        }
        Ok(nccl)
    }

    pub fn version() -> Result<String> {
        let code = Api::find()?.version()?;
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
    /// gets its own thread, because it may block until another communicator's kernels have ended.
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
    fn allows_concurrency(&self) -> bool {
        self.orders_launches
    }

    fn start(&mut self, calls: &[CollectiveCall], stream: usize) -> Result<()> {
        let communicators = calls
            .iter()
            .map(|call| self.communicator(call.collective.group));
        let communicators = communicators.collect::<Result<Vec<_>>>()?;
        let api = &self.api;
        // SAFETY: the layout gives collectives dense buffers, and keeps them until they are awaited.
        let start =
            |(call, communicator)| unsafe { api.enqueue(call, communicator, stream as Stream) };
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
