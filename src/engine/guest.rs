//! A second, unrelated model on an engine's backend, such as a reward model beside the policy.
//!
//! The two share the device's workspace and its communicators, and only their state is apart.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::executor::Engine;
use crate::load::Model;
use ft_graph::{Feeds, Graph, Shape};
use ft_runtime::backend::{Accelerator, Backend, Probe, Program, Reference};

/// An engine that borrows another's backend whenever it runs.
pub struct GuestEngine {
    engine: Engine,
    backend: BorrowedBackend,
}

/// Passes each call to the backend that is lent, with a suffix on the name of all state.
#[derive(Clone)]
struct BorrowedBackend {
    /// Between loans it holds an empty stand-in, which the host keeps during one.
    lent: Arc<Mutex<Box<dyn Backend>>>,
    suffix: &'static str,
}

impl GuestEngine {
    /// Moves the parameters to the host's backend, under names that end in `suffix`.
    pub fn new(
        host: &mut Engine,
        suffix: &'static str,
        model: Model,
        parameters: Vec<(String, Tensor)>,
    ) -> Result<Self> {
        let stand_in: Box<dyn Backend> = Box::new(Reference::new(Device::Cpu));
        let backend = BorrowedBackend {
            lent: Arc::new(Mutex::new(stand_in)),
            suffix,
        };
        let load = || Engine::new(model, Box::new(backend.clone()), parameters);
        let engine = backend.borrowing(host, load)?.in_world(&host.world);
        Ok(Self { engine, backend })
    }

    /// Does `work` with the guest's engine, on the backend of the host that it was loaded on.
    pub fn on<T>(&mut self, host: &mut Engine, work: impl FnOnce(&mut Engine) -> T) -> T {
        if std::mem::replace(&mut self.engine.unloads, host.unloads) != host.unloads {
            self.engine.forget_programs();
        }
        self.backend.borrowing(host, || work(&mut self.engine))
    }
}

impl BorrowedBackend {
    fn borrowing<T>(&self, host: &mut Engine, work: impl FnOnce() -> T) -> T {
        std::mem::swap(&mut host.backend, &mut self.inner());
        let result = work();
        std::mem::swap(&mut host.backend, &mut self.inner());
        result
    }

    fn inner(&self) -> MutexGuard<'_, Box<dyn Backend>> {
        self.lent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn own_name(&self, name: &str) -> String {
        format!("{name}:{}", self.suffix)
    }
}

impl Backend for BorrowedBackend {
    fn describe(&self) -> String {
        self.inner().describe()
    }

    fn fastest_dtype(&self) -> DType {
        self.inner().fastest_dtype()
    }

    fn accelerator(&self) -> Option<Accelerator> {
        self.inner().accelerator()
    }

    fn put(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        self.inner().put(&self.own_name(name), tensor)
    }

    fn put_zeros(&mut self, name: &str, shape: &Shape) -> Result<()> {
        self.inner().put_zeros(&self.own_name(name), shape)
    }

    fn get(&self, name: &str) -> Result<Tensor> {
        self.inner().get(&self.own_name(name))
    }

    fn workspace_bytes(&self, graph: &Graph) -> Result<usize> {
        self.inner().workspace_bytes(graph)
    }

    fn compile(&mut self, mut graph: Graph) -> Result<Program> {
        for input in &mut graph.state {
            input.name = self.own_name(&input.name).into();
        }
        self.inner().compile(graph)
    }

    fn run(&mut self, program: Program, feeds: &Feeds, probe: Probe) -> Result<Vec<Tensor>> {
        self.inner().run(program, feeds, probe)
    }

    fn finish(&self) -> Result<()> {
        self.inner().finish()
    }
}
