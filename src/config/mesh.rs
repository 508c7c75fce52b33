//! Derives the device mesh and the global batch from the settings.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Settings, settings::UnscaledBatch};
use ft_graph::Mesh;
use ft_runtime::comm::{Timeouts, World};

impl Settings {
    /// The number of devices on each of `nodes` nodes, if the settings give it.
    pub fn devices_on_each(&self, nodes: usize) -> Result<Option<usize>> {
        let Some(total) = self.num_processes else {
            return Ok(self.nproc_per_node);
        };
        let each = self.nproc_per_node.unwrap_or(total / nodes);
        ensure!(
            each.saturating_mul(nodes) == total,
            "num_processes={total} counts the devices of all nodes, and {nodes} nodes of {each} are \
             not that many: change it, or give --devices"
        );
        Ok(Some(each))
    }

    /// The device mesh for `ranks` ranks on one node. The data-parallel axis takes the ranks that the
    /// other axes leave.
    pub fn mesh(&self, ranks: usize) -> Result<Mesh> {
        let named = self.named_ranks();
        ensure!(
            ranks.is_multiple_of(named),
            "{} need a multiple of {named} devices, and the job has {ranks}: change them, or --devices",
            self.describe_axes()
        );
        let left = ranks / named;
        let [fsdp, context, tensor] = self
            .axes()
            .map(|axis| usize::try_from(axis).unwrap_or(left));
        Ok(Mesh {
            data: ranks / (fsdp * context * tensor),
            fsdp,
            context,
            tensor,
            nodes: 1,
        })
    }

    /// The device mesh of a running job.
    pub(crate) fn mesh_of(&self, world: &World) -> Result<Mesh> {
        Ok(Mesh {
            nodes: self.device().count_nodes(world),
            ..self.mesh(world.size())?
        })
    }

    /// The product of the axes whose sizes the settings give: the fewest ranks that a job can have.
    pub(crate) fn named_ranks(&self) -> usize {
        let sizes = self.axes().map(|axis| axis.max(1) as usize);
        sizes.into_iter().fold(1, usize::saturating_mul)
    }

    /// The sizes of the FSDP, context and tensor axes, of which one may be -1.
    pub(super) fn axes(&self) -> [i64; 3] {
        [
            self.fsdp_parallelism,
            self.context_parallelism,
            self.tensor_parallelism,
        ]
    }

    /// The mesh's settings, for a message. Context parallelism is named only if it is on.
    pub(super) fn describe_axes(&self) -> String {
        let [fsdp, context, tensor] = self.axes();
        let context = match context {
            1 => String::new(),
            size => format!(", context_parallelism={size}"),
        };
        format!("fsdp_parallelism={fsdp}{context} and tensor_parallelism={tensor}")
    }

    /// The settings with the per-device batch sizes scaled to the global ones, for `replicas`
    /// data-parallel ranks. Everything that counts rows uses these, so it does not depend on the
    /// mesh.
    pub fn for_whole_job(&self, replicas: usize) -> Self {
        let rows = self.per_device_train_batch_size.saturating_mul(replicas);
        Self {
            per_device_train_batch_size: self.global_batch_size.unwrap_or(rows),
            per_device_eval_batch_size: self.per_device_eval_batch_size.saturating_mul(replicas),
            unscaled: UnscaledBatch(
                Some(self.device_batch_size()),
                Some(self.device_eval_batch_size()),
            ),
            ..self.clone()
        }
    }

    /// The rows in one device's batch as the user gave them, even after [`Self::for_whole_job`].
    /// With `global_batch_size`, a step is one such batch, however many devices share it.
    pub fn device_batch_size(&self) -> usize {
        (self.unscaled.0.or(self.global_batch_size)).unwrap_or(self.per_device_train_batch_size)
    }

    /// As [`Self::device_batch_size`], for evaluation.
    pub fn device_eval_batch_size(&self) -> usize {
        self.unscaled.1.unwrap_or(self.per_device_eval_batch_size)
    }

    /// How long a rank waits for the others before it fails.
    pub fn timeouts(&self) -> Timeouts {
        let seconds = |seconds: f64| Duration::from_secs_f64(seconds.clamp(0.001, 1e9));
        Timeouts {
            heartbeat: seconds(self.heartbeat_timeout),
            collective: seconds(self.ddp_timeout),
        }
    }
}
