//! An agent on a made-up NVIDIA driver, in a mount namespace of its own.

use banyan_tests::Cluster;
use serde_json::json;

/// Runs its arguments where `/proc/driver` is `driver`, and `/dev` has only the GPUs in `dev`.
const HOST: &str = r#"
set -e
mkdir host-dev
mount --rbind /dev host-dev
mount -t tmpfs tmpfs /dev
ln -s "$PWD"/host-dev/null "$PWD"/host-dev/urandom /dev
cp -r dev/. /dev
mount --bind driver /proc/driver
exec "$@"
"#;

/// Loading the module brings the cards. A device file comes only if it is asked for.
const MODPROBE: &str = r#"
[ -e driver/nvidia ] || cp -r module driver/nvidia
while [ "${1-}" = -c ]; do
    touch "/dev/nvidia$2"
    shift 2
done
"#;

/// One node with two cards. `setup` runs before its agent starts.
fn node_with_setup(setup: &str) -> Cluster {
    let wrapper = ["unshare", "--mount", "--map-root-user", "./host"];
    let mut cluster = Cluster::plan(1).cores(4).fresh().wrapper(wrapper).prepare();
    cluster.script("host", HOST);
    cluster.script("bin/nvidia-modprobe", MODPROBE);
    cluster
        .shell("mkdir -p dev driver module/gpus/0000:00:00.0 module/gpus/0000:01:00.0")
        .ok();
    for minor in 0..2 {
        cluster.write(
            &format!("module/gpus/0000:0{minor}:00.0/information"),
            format!(
                "Model: \t\t NVIDIA A30\nGPU UUID: \t GPU-ab{minor}\nDevice Minor: \t {minor}\n"
            ),
        );
    }
    cluster.shell(setup).ok();
    cluster.start_agent(0);
    cluster.await_up(1);
    cluster
}

fn devices_of_tasks(cluster: &Cluster) -> Vec<String> {
    let count = &cluster.node(0)["gpus"];
    let run = format!("run -n {count} --gpus-per-task 1 printenv CUDA_VISIBLE_DEVICES");
    cluster.run(&run).sorted_lines()
}

#[test]
fn cards_are_found_before_their_driver_is_loaded_or_their_device_files_exist() {
    for setup in ["true", "cp -r module driver/nvidia"] {
        let cluster = node_with_setup(setup);
        let gpus = json!([{"name": "gpu", "model": "a30", "count": 2}]);
        assert_eq!(cluster.node(0)["gres"], gpus);
        assert_eq!(devices_of_tasks(&cluster), ["0", "1"]);
    }
}

#[test]
fn each_compute_instance_of_a_card_with_mig_is_a_gpu() {
    let cluster = node_with_setup(
        "touch dev/nvidia0 dev/nvidia1
         cp -r module driver/nvidia
         cd driver/nvidia
         mkdir -p capabilities/gpu0/mig capabilities/gpu1/mig
         cd capabilities/gpu1/mig
         mkdir -p gi1/ci0 gi1/ci1 gi2/ci0 gi5
         touch gi1/access",
    );
    assert_eq!(
        devices_of_tasks(&cluster),
        [
            "GPU-ab0",
            "MIG-GPU-ab1/1/0",
            "MIG-GPU-ab1/1/1",
            "MIG-GPU-ab1/2/0"
        ]
    );
}
