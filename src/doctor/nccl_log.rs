//! Reads the transports that NCCL chose from its log, since its API does not report them.

use serde::{Deserialize, Serialize};

/// NCCL's name for its fallback network, plain TCP.
const SOCKET: &str = "Socket";
const MAX_REASONS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NcclTransports {
    /// The network that this rank's connections use, such as `IB`, or `None` if none leaves the node.
    pub network: Option<String>,
    /// Whether the network card reads the GPU's memory itself.
    pub uses_gpu_direct: bool,
    /// Whether some connection inside the node passes through the host's memory.
    pub uses_shared_memory: bool,
    /// What NCCL said of the faster networks that it tried.
    pub reasons: Vec<String>,
}

impl NcclTransports {
    /// Reads a log that was written with `NCCL_DEBUG=INFO`. Every NCCL names a network, but uses it only
    /// if there are several nodes or a connection says so.
    pub fn read(log: &str, has_several_nodes: bool) -> Self {
        let mut found = Self::default();
        for (_, message) in log.lines().filter_map(|line| line.split_once("NCCL INFO ")) {
            if let Some(name) = message.strip_prefix("Using network ") {
                found.network = has_several_nodes
                    .then(|| name.trim().into())
                    .or(found.network);
            } else if let Some((_, route)) = message.split_once(" via NET/") {
                found.network = route.split('/').next().map(String::from);
                found.uses_gpu_direct |= route.contains("/GDRDMA");
            } else if message.contains(" via SHM") {
                found.uses_shared_memory = true;
            } else if ["NET/IB", "NET/Plugin"]
                .iter()
                .any(|it| message.starts_with(it))
                && found.reasons.len() < MAX_REASONS
            {
                found.reasons.push(message.trim().into());
            }
        }
        found
    }

    pub fn uses_sockets(&self) -> bool {
        self.network.as_deref() == Some(SOCKET)
    }
}
