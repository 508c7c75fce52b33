//! PJRT executables: compiling, analysing, serialising and launching them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{
    Client, Device, DeviceBuffer, DeviceEvent, OptionValue, Plugin, XlaTopology,
    ffi::{self, Extensible, Handle},
    values,
};
use crate::backend::pjrt::CompilerStats;

/// A program and its compile options.
pub struct ProgramSource<'a> {
    pub stablehlo: &'a str,
    /// An encoded `CompileOptionsProto`.
    pub options: Vec<u8>,
}

impl ProgramSource<'_> {
    fn program(&self) -> Extensible<ffi::Program> {
        const FORMAT: &str = "mlir";
        Extensible::new(|program: &mut ffi::Program| {
            (program.code, program.code_size) = (self.stablehlo.as_ptr(), self.stablehlo.len());
            (program.format, program.format_size) = (FORMAT.as_ptr(), FORMAT.len());
        })
    }
}

/// A compiled program that is not loaded on any device.
pub struct XlaExecutable {
    plugin: &'static Plugin,
    handle: Handle,
}

impl XlaExecutable {
    /// Compiles for a topology, without a client or devices.
    pub fn compile(topology: &XlaTopology, source: &ProgramSource) -> Result<Self> {
        let (plugin, program) = (topology.plugin, source.program());
        // SAFETY: the topology, the program and the options outlive the call.
        let compiled = unsafe {
            plugin.call(|args: &mut ffi::Compile| {
                (args.topology, args.program) = (topology.handle, &program);
                (args.compile_options, args.compile_options_size) =
                    (source.options.as_ptr(), source.options.len());
            })
        }?;
        Ok(Self {
            plugin,
            handle: compiled.executable,
        })
    }

    pub fn stats(&self) -> Result<CompilerStats> {
        // SAFETY: the executable is alive, and holds the properties.
        let (memory, cost) = unsafe {
            let memory = (self.plugin).call(|args: &mut ffi::Executable_GetCompiledMemoryStats| {
                args.executable = self.handle
            });
            let cost = (self.plugin)
                .call(|args: &mut ffi::Executable_GetCostAnalysis| args.executable = self.handle);
            (
                memory,
                cost.map(|cost| values::read(cost.properties, cost.num_properties)),
            )
        };
        let memory = memory.context("the compiler gave no figures for memory")?;
        let bytes = |count: i64| count.max(0) as usize;
        let cost = |name: &str| match cost.as_ref().ok()?.get(name)? {
            OptionValue::Float(number) => Some(*number),
            _ => None,
        };
        Ok(CompilerStats {
            argument_bytes: bytes(memory.argument_size_in_bytes),
            result_bytes: bytes(memory.output_size_in_bytes - memory.alias_size_in_bytes),
            temporary_bytes: bytes(memory.temp_size_in_bytes),
            code_bytes: bytes(memory.generated_code_size_in_bytes),
            host_bytes: bytes(memory.host_temp_size_in_bytes),
            flops: cost("flops"),
            bytes_accessed: cost("bytes accessed"),
        })
    }

    /// Serialises the program for [`LoadedExecutable::deserialize`], which needs the same plugin.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        // SAFETY: the executable is alive, and the bytes are copied before they are freed.
        unsafe {
            let args = (self.plugin)
                .call(|args: &mut ffi::Executable_Serialize| args.executable = self.handle)?;
            let bytes = ffi::array(args.serialized_bytes, args.serialized_bytes_size).to_vec();
            if let Some(free) = args.serialized_executable_deleter {
                free(args.serialized_executable);
            }
            Ok(bytes)
        }
    }
}

impl Drop for XlaExecutable {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle, and does not use it again.
        unsafe {
            (self.plugin)
                .destroy(|args: &mut ffi::Executable_Destroy| args.executable = self.handle)
        };
    }
}

/// A compiled program that a client can run.
pub struct LoadedExecutable {
    pub executable: XlaExecutable,
    handle: Handle,
    client: Arc<Client>,
    results: usize,
}

// SAFETY: a loaded executable may be run from several threads at once.
unsafe impl Send for LoadedExecutable {}
// SAFETY: a loaded executable may be run from several threads at once.
unsafe impl Sync for LoadedExecutable {}

impl LoadedExecutable {
    pub fn compile(client: &Arc<Client>, source: &ProgramSource) -> Result<Self> {
        let program = source.program();
        // SAFETY: the client, the program and the options outlive the call.
        unsafe {
            let compiled = client.plugin.call(|args: &mut ffi::Client_Compile| {
                (args.client, args.program) = (client.handle, &program);
                (args.compile_options, args.compile_options_size) =
                    (source.options.as_ptr(), source.options.len());
            })?;
            Self::adopt(client, compiled.executable)
        }
    }

    pub fn deserialize(client: &Arc<Client>, bytes: &[u8]) -> Result<Self> {
        // SAFETY: the client and the bytes outlive the call.
        unsafe {
            let loaded = client
                .plugin
                .call(|args: &mut ffi::Executable_DeserializeAndLoad| {
                    args.client = client.handle;
                    (args.serialized_executable, args.serialized_executable_size) =
                        (bytes.as_ptr(), bytes.len());
                })?;
            Self::adopt(client, loaded.loaded_executable)
        }
    }

    /// # Safety
    /// `handle` must be a loaded executable of this client, and nothing else may own it.
    unsafe fn adopt(client: &Arc<Client>, handle: Handle) -> Result<Self> {
        let plugin = client.plugin;
        // SAFETY: the caller guarantees that the handle is live.
        let (executable, results) = unsafe {
            let inner = plugin.call(|args: &mut ffi::LoadedExecutable_GetExecutable| {
                args.loaded_executable = handle
            })?;
            let count = plugin
                .call(|args: &mut ffi::Executable_NumOutputs| args.executable = inner.executable)?;
            (
                XlaExecutable {
                    plugin,
                    handle: inner.executable,
                },
                count.num_outputs,
            )
        };
        Ok(Self {
            executable,
            handle,
            client: client.clone(),
            results,
        })
    }

    /// The index of a device among this host's partitions of the program.
    pub fn partition_on(&self, device: &Device) -> Result<usize> {
        // SAFETY: the executable is alive, and holds the list.
        let devices = unsafe {
            let args = (self.client.plugin).call(
                |args: &mut ffi::LoadedExecutable_AddressableDevices| args.executable = self.handle,
            )?;
            ffi::array(args.addressable_devices, args.num_addressable_devices)
        };
        let place = devices.iter().position(|&handle| handle == device.handle);
        place.context("the program was compiled for other devices")
    }

    /// Launches this host's partitions, each with its own arguments, or a portable program on the one given
    /// device. Returns each partition's results, and the event that signals that they are ready.
    pub fn start(
        &self,
        arguments: &[&[Arc<DeviceBuffer>]],
        portable_on: Option<&Device>,
        launch_id: i32,
    ) -> Result<Vec<(Vec<DeviceBuffer>, DeviceEvent)>> {
        let count = arguments.first().map_or(0, |list| list.len());
        ensure!(
            arguments.iter().all(|list| list.len() == count),
            "the partitions' arguments differ"
        );
        let handles =
            |list: &&[Arc<DeviceBuffer>]| list.iter().map(|buffer| buffer.handle).collect();
        let inputs: Vec<Vec<Handle>> = arguments.iter().map(handles).collect();
        let mut outputs = vec![vec![Handle::default(); self.results]; inputs.len()];
        let mut events = vec![Handle::default(); inputs.len()];
        let input_lists: Vec<_> = inputs.iter().map(Vec::as_ptr).collect();
        let output_lists: Vec<_> = outputs.iter_mut().map(Vec::as_mut_ptr).collect();
        let options =
            Extensible::new(|options: &mut ffi::ExecuteOptions| options.launch_id = launch_id);
        // SAFETY: each list has the stated length, with room for every result. The plugin checks the number
        // of lists, and the arguments' shapes and devices.
        unsafe {
            self.client
                .plugin
                .call(|args: &mut ffi::LoadedExecutable_Execute| {
                    (args.executable, args.options) = (self.handle, &options);
                    (args.num_devices, args.num_args) = (inputs.len(), count);
                    (args.argument_lists, args.output_lists) =
                        (input_lists.as_ptr(), output_lists.as_ptr());
                    args.device_complete_events = events.as_mut_ptr();
                    args.execute_device =
                        portable_on.map_or(Handle::default(), |device| device.handle);
                })
        }?;
        let client = || self.client.clone();
        let adopt = |(results, event): (Vec<Handle>, Handle)| {
            let results = results.into_iter().map(|handle| DeviceBuffer {
                client: client(),
                handle,
            });
            (
                results.collect(),
                DeviceEvent {
                    client: client(),
                    handle: event,
                },
            )
        };
        Ok(outputs.into_iter().zip(events).map(adopt).collect())
    }
}

impl Drop for LoadedExecutable {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle, and does not use it again.
        unsafe {
            (self.client.plugin)
                .destroy(|args: &mut ffi::LoadedExecutable_Destroy| args.executable = self.handle)
        };
    }
}
