"""deploy/kubernetes, under a real API server and real Job and StatefulSet controllers.

There is no node, so no container runs. The tests report how pods end, as a kubelet would.
"""

import base64
import json
import secrets
import shutil
import uuid

import pytest

from tests.deploy.slow.machines import DEPLOY, new_token, run
from tests.processes import wait_until

pytestmark = pytest.mark.slow

INDEX = "batch.kubernetes.io/job-completion-index"


class Cluster:
    def __init__(self, site, folder):
        self.machine = site.machine()
        self.machine.add_network("lan", "10.0.0")
        self._folder, self._config = folder, folder / "kubeconfig"
        token = secrets.token_hex()
        (folder / "users").write_text(f"{token},admin,admin,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        server = {"server": "https://10.0.0.1:6443", "certificate-authority": "apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))

        # Proxy settings would send these elsewhere.
        self._variables = {"NO_PROXY": "*", "no_proxy": "*"}
        self.machine.start("etcd", f"--data-dir={folder}/etcd").expect("ready to serve client")
        self.machine.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--advertise-address=10.0.0.1",
            "--service-cluster-ip-range=10.1.0.0/24",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/users",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            **self._variables,
        ).expect("Serving securely")
        wait_until(lambda: self.kubectl("get", "--raw=/readyz", code=None) == "ok", "the API")
        self.machine.start(
            "kube-controller-manager",
            f"--kubeconfig={self._config}",
            "--controllers=disruption,job,serviceaccount,statefulset",
            "--leader-elect=false",
            "--secure-port=0",
            **self._variables,
        )

    def kubectl(self, *arguments, **keywords):
        flags = (f"--kubeconfig={self._config}", f"--cache-dir={self._folder}/cache")
        return self.machine.run("kubectl", *flags, *arguments, **keywords, **self._variables)


class Namespace:
    """It admits only pods that meet the strictest Pod Security Standard."""

    def __init__(self, cluster, folder):
        self._cluster, self._name = cluster, f"test-{uuid.uuid4().hex[:8]}"
        self.folder = folder / "kubernetes"
        shutil.copytree(DEPLOY / "kubernetes", self.folder, ignore=shutil.ignore_patterns("*token"))
        self.kubectl("create", "namespace", self._name)
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.kubectl("label", "namespace", self._name, *labels)
        wait_until(lambda: self.get("serviceaccounts")["items"], "the default account")

    def kubectl(self, *arguments, **keywords):
        return self._cluster.kubectl(f"--namespace={self._name}", *arguments, **keywords)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def apply(self, name, **keywords):
        flags = ("--server-side", "--validate=strict", "--warnings-as-errors")
        return self.kubectl("apply", *flags, "--kustomize", self.folder / name, **keywords)

    def apply_servers(self):
        for name in ("token", "http-token"):
            new_token(self.folder / "servers" / name)
        self.apply("servers")

    def pods(self, count, component="worker"):
        """Waits until this many pods have not ended, and returns them sorted by name."""

        def find():
            pods = self.get("pods", f"--selector=app.kubernetes.io/component={component}")["items"]
            pods = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
            return len(pods) == count and pods

        return wait_until(find, f"{count} pods")

    def end(self, pod, code, evicted=False):
        container = {"name": "worker", "state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
        if evicted:
            status["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
        flags = ("--subresource=status", "--patch", json.dumps({"status": status}))
        self.kubectl("patch", "pod", pod["metadata"]["name"], *flags)

    def outcome(self):
        def find():
            conditions = self.get("jobs")["items"][0]["status"].get("conditions", [])
            return next((c for c in conditions if c["type"] in ("Complete", "FailureTarget")), None)

        return wait_until(find, "the Job's outcome")["reason"]


@pytest.fixture(scope="module")
def cluster(shared_site, tmp_path_factory):
    return Cluster(shared_site, tmp_path_factory.mktemp("kubernetes"))


@pytest.fixture
def namespace(cluster, tmp_path):
    return Namespace(cluster, tmp_path)


def test_nothing_is_applied_without_secrets_of_ones_own(namespace):
    assert "token" in namespace.apply("servers", code=1)
    assert not namespace.get("statefulsets")["items"]


def test_validation_would_notice_a_misspelt_field(namespace):
    path = namespace.folder / "fixed-job" / "job.yaml"
    path.write_text(path.read_text().replace("maxFailedIndexes", "maxFailedIndices"))
    assert "maxFailedIndices" in namespace.apply("fixed-job", code=1)


def test_the_server_list_names_each_pod_and_each_has_a_volume(namespace):
    namespace.apply_servers()
    replicas = namespace.get("statefulset", "shardstep-server")["spec"]["replicas"]
    pods = namespace.pods(replicas, "server")
    names = [f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}:7100" for pod in pods]
    listed = namespace.get("configmap", "shardstep-cluster")["data"]["SHARDSTEP_SERVERS"]
    assert listed.split(",") == names
    service = namespace.get("service", pods[0]["spec"]["subdomain"])["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= pods[0]["metadata"]["labels"].items()
    assert len(namespace.get("persistentvolumeclaims")["items"]) == replicas


def test_servers_keep_to_their_own_nodes_and_only_one_may_be_evicted(namespace):
    namespace.apply_servers()
    pods = namespace.pods(3, "server")
    for pod in pods:
        apart = pod["spec"]["affinity"]["podAntiAffinity"]
        (rule,) = apart["requiredDuringSchedulingIgnoredDuringExecution"]
        assert rule["topologyKey"] == "kubernetes.io/hostname"
        assert rule["labelSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    def allowed_once_ready(count):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        flags = ("--subresource=status", "--patch", json.dumps({"status": status}))
        for pod in pods[:count]:
            namespace.kubectl("patch", "pod", pod["metadata"]["name"], *flags)

        def budget():
            status = namespace.get("poddisruptionbudget", "shardstep-server")["status"]
            return status["currentHealthy"] == count and status

        return wait_until(budget, f"{count} healthy servers")["disruptionsAllowed"]

    assert [allowed_once_ready(count) for count in (2, 3)] == [0, 1]


def mount(namespace, pod, root):
    """Writes the pod's volumes under `root`, and returns what moves a path there."""
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    for entry in pod["spec"]["containers"][0]["volumeMounts"]:
        folder, volume = root / entry["mountPath"][1:], volumes[entry["name"]]
        folder.mkdir(parents=True)
        if source := volume.get("configMap"):
            for name, text in namespace.get("configmap", source["name"])["data"].items():
                (folder / name).write_text(text)
        if source := volume.get("secret"):
            data = namespace.get("secret", source["secretName"])["data"]
            for item in source.get("items", [{"key": key, "path": key} for key in data]):
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
                (folder / item["path"]).chmod(source["defaultMode"])
    return lambda word: word.replace("=/", f"={root}/")


def test_the_servers_command_passes_its_probes_and_admits_the_workers(namespace, site, tmp_path):
    namespace.apply_servers()
    pod = namespace.pods(3, "server")[0]
    container, machine = pod["spec"]["containers"][0], site.machine()
    moved = mount(namespace, pod, tmp_path / "server")
    machine.start(*map(moved, container["command"])).expect("listening on")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in (container[name]["httpGet"] for name in ("livenessProbe", "readinessProbe")):
        assert machine.get(f"http://127.0.0.1:{ports[probe['port']]}{probe['path']}")[0] == 200

    namespace.apply("fixed-job")
    namespace.apply("elastic-pool")
    listing = ("shardstep", "jobs", "list", f"--servers=127.0.0.1:{ports['train']}")
    machine.run(*listing, code=77)
    for pod in namespace.pods(4 + 3):
        moved = mount(namespace, pod, tmp_path / pod["metadata"]["name"])
        variables = {
            entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]
        }
        assert variables["SHARDSTEP_REPLICAS"] == "2"
        machine.run(*listing, moved(f"--token-file={variables['SHARDSTEP_TOKEN_FILE']}"))


@pytest.mark.parametrize("evicted", [False, True], ids=["crashed", "evicted"])
def test_a_fixed_job_replaces_every_rank_and_charges_only_the_cause(namespace, evicted):
    namespace.apply("fixed-job")
    pods = namespace.pods(4)
    assert {"name": "WORLD_SIZE", "value": "4"} in pods[0]["spec"]["containers"][0]["env"]
    namespace.end(pods[0], 137, evicted)
    for pod in pods[1:]:
        namespace.end(pod, 75)

    pods = namespace.pods(4)
    notes = [pod["metadata"]["annotations"] for pod in pods]
    assert [note[INDEX] for note in notes] == ["0", "1", "2", "3"]
    charged = [int(note["batch.kubernetes.io/job-index-failure-count"]) for note in notes]
    assert charged == [0 if evicted else 1, 0, 0, 0]
    for pod in pods:
        namespace.end(pod, 0)
    assert namespace.outcome() == "CompletionsReached"


@pytest.mark.parametrize("code", [64, 65, 76, 77, 78])
@pytest.mark.parametrize(("name", "count"), [("fixed-job", 4), ("elastic-pool", 3)])
def test_an_error_that_would_only_happen_again_fails_the_job(namespace, name, count, code):
    namespace.apply(name)
    namespace.end(namespace.pods(count)[1], code)
    assert namespace.outcome() == "PodFailurePolicy"


def test_an_elastic_pool_grows_replaces_one_worker_and_ends(namespace):
    namespace.apply("elastic-pool")
    namespace.pods(3)
    namespace.kubectl(
        "patch", "job", "shardstep-elastic", "--patch", '{"spec": {"parallelism": 5}}'
    )
    lost, *others = (pod["metadata"]["name"] for pod in namespace.pods(5))
    namespace.end(namespace.get("pod", lost), 137)
    pods = namespace.pods(5)
    assert set(others) < {pod["metadata"]["name"] for pod in pods}
    for pod in pods:
        namespace.end(pod, 0)
    assert namespace.outcome() == "CompletionsReached"
