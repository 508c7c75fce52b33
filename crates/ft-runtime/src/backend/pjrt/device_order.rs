//! Assigns the ranks of a mesh to devices by their physical topology, so that collectives use neighbouring
//! chips.

use super::api::DeviceDescription;
use ft_graph::Mesh;

const AXES: [[usize; 3]; 6] = [
    [0, 1, 2],
    [1, 0, 2],
    [0, 2, 1],
    [2, 0, 1],
    [1, 2, 0],
    [2, 1, 0],
];

/// For each rank, the index of its device in `devices`.
///
/// The order depends only on the devices' coordinates, not on the order in which hosts list them. So a
/// program that was compiled ahead of time matches the run, and no process group wraps around the edge of a
/// slice.
///
/// Slices come one after another, so that only data parallelism crosses between them. Within a slice, the
/// torus's axes are ordered so that tensor parallelism, and then context parallelism and FSDP,
/// get whole rings.
pub fn order(devices: &[DeviceDescription], mesh: Mesh) -> Vec<usize> {
    let extent = |place: &dyn Fn(&DeviceDescription) -> i64| {
        let places = devices.iter().map(place);
        places.clone().max().unwrap_or(0) - places.min().unwrap_or(0) + 1
    };
    let cores = extent(&|device| device.core);
    let sides = [0, 1, 2].map(|axis| extent(&|device| device.coords[axis]));
    let misfit = |axes: &[usize; 3]| {
        let sizes = [0, 1, 2, 3].map(|count| {
            cores
                * axes[..count]
                    .iter()
                    .map(|&axis| sides[axis])
                    .product::<i64>()
        });
        [
            mesh.tensor,
            mesh.example_group().size,
            mesh.model_group().size,
        ]
        .map(|size| size > 1 && !sizes.contains(&(size as i64)))
    };
    let axes = AXES.into_iter().min_by_key(misfit).unwrap_or(AXES[0]);

    let mut order = Vec::from_iter(0..devices.len());
    order.sort_by_key(|&place| {
        let device = &devices[place];
        let [x, y, z] = axes.map(|axis| device.coords[axis]);
        (device.slice, z, y, x, device.core, device.id)
    });
    order
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use ft_graph::ProcessGroup;

    /// Slices of hosts with 2 × 2 chips each, listed host by host.
    fn pods(slices: i64, [width, depth, height]: [i64; 3]) -> Vec<DeviceDescription> {
        let device = |id: i64| {
            let (chip, host) = (id % 4, id / 4 % (width * depth * height / 4));
            let [x, y, z] = [
                host % (width / 2),
                host / (width / 2) % (depth / 2),
                host / (width * depth / 4),
            ];
            let coords = [2 * x + chip % 2, 2 * y + chip / 2, z];
            DeviceDescription {
                id,
                slice: id / (width * depth * height),
                coords,
                ..DeviceDescription::default()
            }
        };
        (0..slices * width * depth * height).map(device).collect()
    }

    /// How many slices, and how many coordinates along x, y and z, each such process group spans.
    fn spans(devices: &[DeviceDescription], mesh: Mesh, group: ProcessGroup) -> [usize; 4] {
        let order = order(devices, mesh);
        let span = |rank: usize| {
            let members = group.members(rank).map(|rank| &devices[order[rank]]);
            let places = members.map(|device| {
                [
                    device.slice,
                    device.coords[0],
                    device.coords[1],
                    device.coords[2],
                ]
            });
            [0, 1, 2, 3].map(|axis| {
                HashSet::<i64>::from_iter(places.clone().map(|place| place[axis])).len()
            })
        };
        assert!((0..devices.len()).all(|rank| span(rank) == span(0)));
        span(0)
    }

    #[test]
    fn each_axis_of_the_mesh_is_one_of_the_hardware() {
        let (mut devices, mesh) = (
            pods(2, [16, 16, 1]),
            Mesh {
                data: 2,
                fsdp: 16,
                tensor: 16,
                ..Mesh::ALONE
            },
        );
        for _ in 0..2 {
            assert_eq!(spans(&devices, mesh, mesh.tensor_group()), [1, 16, 1, 1]);
            assert_eq!(spans(&devices, mesh, mesh.fsdp_group()), [1, 1, 16, 1]);
            assert_eq!(spans(&devices, mesh, mesh.data_group()), [2, 1, 1, 1]);
            // The second pass lists the hosts in another order, since the first host need not be at the
            // origin.
            devices.rotate_left(300);
        }
    }

    #[test]
    fn the_order_is_the_same_whichever_host_comes_first() {
        let mesh = Mesh {
            data: 2,
            fsdp: 8,
            tensor: 4,
            ..Mesh::ALONE
        };
        let mut devices = pods(2, [8, 4, 1]);
        let in_order = |devices: &[DeviceDescription]| {
            Vec::from_iter(order(devices, mesh).iter().map(|&at| devices[at].clone()))
        };
        let described = in_order(&devices);
        for _ in 0..devices.len() / 4 {
            devices.rotate_left(4);
            assert_eq!(in_order(&devices), described);
        }
        // A slice this small has no wraparound links, so each neighbour in a group must be one hop away.
        for group in described.chunks(mesh.tensor) {
            for [a, b] in group.array_windows() {
                let hops = (a.coords.iter().zip(b.coords)).map(|(a, b)| a.abs_diff(b));
                assert_eq!(hops.sum::<u64>(), 1);
            }
        }
    }

    #[test]
    fn the_tensor_axis_takes_the_side_of_its_own_length() {
        let (devices, mesh) = (
            pods(1, [4, 4, 8]),
            Mesh {
                data: 1,
                fsdp: 16,
                tensor: 8,
                ..Mesh::ALONE
            },
        );
        assert_eq!(spans(&devices, mesh, mesh.tensor_group()), [1, 1, 1, 8]);
        assert_eq!(spans(&devices, mesh, mesh.fsdp_group()), [1, 4, 4, 1]);
    }

    #[test]
    fn the_context_axis_takes_the_side_of_its_own_length() {
        let mesh = Mesh {
            data: 16,
            context: 8,
            ..Mesh::ALONE
        };
        assert_eq!(
            spans(&pods(1, [4, 4, 8]), mesh, mesh.context_group()),
            [1, 1, 1, 8]
        );
    }

    #[test]
    fn devices_without_coordinates_keep_their_order() {
        let mesh = Mesh {
            data: 2,
            fsdp: 1,
            tensor: 2,
            ..Mesh::ALONE
        };
        assert_eq!(
            order(&vec![DeviceDescription::default(); 4], mesh),
            [0, 1, 2, 3]
        );
    }
}
