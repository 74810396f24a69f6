//! Tests of hardware detection on fake machines.

use super::*;

struct FakeMachine(tempfile::TempDir);

impl FakeMachine {
    /// A machine whose cores alternate between two sockets. The threads `n` and `n + 4` share a core.
    fn new() -> Self {
        let fake = Self(tempfile::tempdir().unwrap());
        for cpu in 0..8 {
            let place = format!("sys/devices/system/cpu/cpu{cpu}/topology");
            fake.write(
                &format!("{place}/physical_package_id"),
                &format!("{}\n", cpu % 2),
            );
            let siblings = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            fake.write(&format!("{place}/thread_siblings_list"), &siblings);
        }
        fake.write(
            "proc/meminfo",
            "MemTotal:        8388608 kB\nMemFree: 1 kB\n",
        );
        fake
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn machine(&self, allowed: &[u32]) -> Machine<'_> {
        Machine {
            base_dir: self.0.path(),
            allowed_cpus: allowed.into(),
            env_var: &|_| None,
        }
    }

    fn gpus(&self, name: &str, list: Option<&str>) -> gpus::Gpus {
        let variable = |asked: &str| list.filter(|_| asked == name).map(str::to_owned);
        Machine {
            env_var: &variable,
            ..self.machine(&[0])
        }
        .gpus()
    }
}

fn threads(topology: &Topology) -> Vec<Vec<u32>> {
    topology
        .cores
        .iter()
        .map(|core| core.threads.clone())
        .collect()
}

#[test]
fn cores_are_found_socket_by_socket_within_the_affinity() {
    let fake = FakeMachine::new();
    let (hardware, topology) = fake.machine(&[0, 1, 2, 3, 4, 5, 6, 7]).detect(None, None);
    assert_eq!(
        (hardware.cores, hardware.threads_per_core, hardware.memory),
        (4, 2, 8192)
    );
    assert_eq!(threads(&topology), [[0, 4], [2, 6], [1, 5], [3, 7]]);
    let (hardware, topology) = fake.machine(&[1, 2, 6]).detect(None, None);
    assert_eq!((hardware.cores, hardware.threads_per_core), (2, 1));
    assert_eq!(threads(&topology), [&[2, 6][..], &[1]]);
}

#[test]
fn without_sysfs_each_thread_is_a_core() {
    let (_, topology) = FakeMachine(tempfile::tempdir().unwrap())
        .machine(&[2, 10])
        .detect(None, None);
    assert_eq!(threads(&topology), [[2], [10]]);
}

#[test]
fn declared_cores_have_one_thread() {
    let (hardware, _) = FakeMachine::new().machine(&[0, 4]).detect(Some(9), None);
    assert_eq!(
        (
            hardware.cores,
            hardware.threads_per_core,
            hardware.is_declared
        ),
        (9, 1, true)
    );
}

#[test]
fn a_description_of_threads_that_the_agent_lacks_is_foreign() {
    let is_foreign = |thread| {
        let cores = vec![CpuCore {
            socket: 0,
            numa_node: 0,
            threads: vec![thread],
        }];
        let topology_file = TopologyFile {
            cores,
            memory: None,
        };
        FakeMachine::new()
            .machine(&[0, 1])
            .detect(None, Some(topology_file))
            .1
            .is_foreign
    };
    assert_eq!([1, 2].map(is_foreign), [false, true]);
}

#[test]
fn the_lowest_cgroup_limit_lowers_the_memory() {
    let fake = FakeMachine::new();
    fake.write("proc/self/cgroup", "4:cpu,memory:/old\n0::/a/b\n");
    fake.write("sys/fs/cgroup/a/b/memory.max", "max\n");
    fake.write(
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes",
        "9223372036854771712\n",
    );
    assert_eq!(fake.machine(&[]).memory(), 8192);
    fake.write("sys/fs/cgroup/a/memory.max", "2147483648\n");
    assert_eq!(fake.machine(&[]).memory(), 2048);
    fake.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1073741824\n");
    assert_eq!(fake.machine(&[]).memory(), 1024);
}

#[test]
fn nvidia_gpus_are_those_with_a_device_that_the_variable_leaves() {
    let fake = FakeMachine::new();
    let found = |list| fake.gpus("CUDA_VISIBLE_DEVICES", list);
    assert!(found(Some("0,GPU-1")).names.is_empty());
    for minor in 0..4 {
        let card = format!("Model: \t\t NVIDIA A100 80GB\nIRQ: 9\nDevice Minor: \t {minor}\n");
        fake.write(
            &format!("proc/driver/nvidia/gpus/0000:0{minor}:00.0/information"),
            &card,
        );
    }
    for device in [
        "nvidia0",
        "nvidia2",
        "nvidia3",
        "nvidia7",
        "nvidiactl",
        "nvidia-uvm",
    ] {
        fake.write(&format!("dev/{device}"), "");
    }
    assert_eq!(found(None).names, ["0", "1", "2"]);
    assert_eq!(found(None).model.unwrap(), "a100_80gb");
    assert_eq!(found(Some("2, GPU-8f,3,0")).names, ["2", "GPU-8f"]);
    assert_eq!(found(Some("1,1")).names, ["1"]);
    assert!(found(Some("")).names.is_empty() && found(Some("-1")).names.is_empty());
}

#[test]
fn amd_gpus_are_the_nodes_with_simd_units() {
    let fake = FakeMachine::new();
    for (node, units) in [(0, 0), (1, 440), (2, 440), (3, 440)] {
        let properties = format!(
            "simd_count {units}\ngfx_target_version 90010\ndrm_render_minor {}\n",
            127 + node
        );
        fake.write(
            &format!("sys/class/kfd/kfd/topology/nodes/{node}/properties"),
            &properties,
        );
    }
    fake.write("dev/dri/renderD128", "");
    fake.write("dev/dri/renderD130", "");
    let all = fake.gpus("ROCR_VISIBLE_DEVICES", None);
    assert_eq!(
        (all.names.len(), all.model.as_deref(), all.is_rocm),
        (2, Some("gfx90a"), true)
    );
    assert_eq!(fake.gpus("ROCR_VISIBLE_DEVICES", Some("1")).names, ["1"]);
}

#[test]
fn sockets_numa_nodes_and_the_cpus_near_each_gpu_are_found() {
    let fake = FakeMachine::new();
    fake.write("sys/devices/system/cpu/cpu1/node3/cpulist", "1,5");
    // The minor numbers are not in PCI order, which the indices follow.
    for (minor, address, cpus) in [(0, "0000:8a:00.0", "1,3-9"), (1, "0000:07:00.0", "0")] {
        let card = format!("Model: A100\nDevice Minor: {minor}\n");
        fake.write(
            &format!("proc/driver/nvidia/gpus/{address}/information"),
            &card,
        );
        fake.write(
            &format!("sys/bus/pci/devices/{address}/local_cpulist"),
            cpus,
        );
        fake.write(&format!("dev/nvidia{minor}"), "");
    }
    let (hardware, topology) = fake.machine(&[0, 1, 5]).detect(None, None);
    let details = hardware.details.unwrap();
    assert_eq!(
        (details.sockets, details.largest_socket),
        (2, hardware.cores / 2)
    );
    assert!(topology.cores.iter().map(|core| core.numa_node).eq([0, 3]));
    assert_eq!(
        [&topology.gpu_cpus["0"][..], &topology.gpu_cpus["1"]],
        [&[0][..], &[1, 5]]
    );
}
