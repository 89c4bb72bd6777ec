import base64
import json
from contextlib import ExitStack
from dataclasses import replace

import pytest
import yaml

from external_tools import CHART, DEPLOY, render_chart, require_tools, run_kubernetes, run_tool
from fake_kubelet import Pod, pick_loopback_address
from feedline.client import Credentials, Loader, WorkerError
from harness import run_feedline, take, to_comparable, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

CORE_API, APPS_API = "/api/v1/namespaces/ml", "/apis/apps/v1/namespaces/ml"
PIPELINES = """\
# {{ .Release.Name }} <no value> $(POD_IP) \x85
from feedline import pipeline as fp
from settings import LENGTH

def train() -> fp.Pipeline:
    rows = fp.read_jsonl("train-*", block_bytes=8000).shuffle().repeat()
    return rows.tokenize("text", "spiece.model").pack("text", LENGTH).next_token("text")
"""


@pytest.fixture(scope="module", autouse=True)
def tools():
    require_tools()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with run_kubernetes(directory) as cluster:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.request("/api/v1/namespaces", {"metadata": {"name": "ml", "labels": labels}})
        cluster.request(f"{CORE_API}/serviceaccounts", {"metadata": {"name": "default"}})
        (directory / "pipelines.py").write_text(PIPELINES)
        code = ("--set-file", f"pipelines={directory / 'pipelines.py'}", "--set=image=feedline:1")
        cluster.run_helm(
            "install", "loaders", CHART, *code, r"--set=files.settings\.py=LENGTH = 64"
        )
        yield cluster


def get_pod_spec(cluster):
    return cluster.request(f"{APPS_API}/deployments/loaders")["spec"]["template"]["spec"]


def admit_pod(cluster, spec):
    return cluster.request(
        f"{CORE_API}/pods?dryRun=All", {"metadata": {"name": "pod"}, "spec": spec}
    )


def test_pods_pass_restricted_pod_security(cluster):
    admit_pod(cluster, spec := get_pod_spec(cluster))
    del spec["securityContext"]["seccompProfile"]
    with pytest.raises(OSError, match="violates PodSecurity"):
        admit_pod(cluster, spec)


def test_selectors_match_only_workers_of_their_release(cluster):
    deployment = cluster.request(f"{APPS_API}/deployments/loaders")
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    service = cluster.request(f"{CORE_API}/services/loaders")["spec"]
    policy = cluster.request("/apis/networking.k8s.io/v1/namespaces/ml/networkpolicies/loaders")
    budget = cluster.request("/apis/policy/v1/namespaces/ml/poddisruptionbudgets/loaders")
    selectors = [policy["spec"]["podSelector"], budget["spec"]["selector"]]
    for selector in [service["selector"], *(item["matchLabels"] for item in selectors)]:
        assert selector.items() <= labels.items() and "loaders" in selector.values()
    assert service["clusterIP"] == "None"


def test_upgrade_keeps_credentials_and_trainer_secret_has_no_private_key(cluster):
    def read_secrets():
        return [
            cluster.request(f"{CORE_API}/secrets/loaders-{role}")["data"]
            for role in ("worker", "trainer")
        ]

    before = read_secrets()
    cluster.run_helm("upgrade", "loaders", CHART, "--reuse-values", "--set=autoscaling.max=9")
    scaler = cluster.request("/apis/autoscaling/v2/namespaces/ml/horizontalpodautoscalers/loaders")
    assert scaler["spec"]["maxReplicas"] == 9
    assert read_secrets() == before and set(before[1]) == {"ca.crt", "token"}


def test_credentials_rendered_offline_cannot_replace_deployed_secrets(cluster):
    for name in ("worker", "trainer"):
        secret = cluster.request(path := f"{CORE_API}/secrets/loaders-{name}")
        secret["data"]["token"] = render_chart()["Secret"]["data"]["token"]
        with pytest.raises(OSError, match="immutable"):
            cluster.request(path, secret, method="PUT")


@pytest.mark.parametrize("cores", ["2", "16"])
def test_resource_requests_equal_limits(cluster, cores):
    deployment = render_chart(resources={"limits": {"cpu": cores}})["Deployment"]
    spec = deployment["spec"]["template"]["spec"]
    (container,) = admit_pod(cluster, spec)["spec"]["containers"]
    assert container["resources"]["requests"] == {"cpu": cores, "memory": "8Gi"}


def test_only_gke_identity_enables_tensorflow_metadata_lookup():
    def render_env(**annotations):
        deployment = render_chart(serviceAccount={"annotations": annotations})["Deployment"]
        pod = deployment["spec"]["template"]
        return {
            variable["name"]: variable.get("value")
            for variable in pod["spec"]["containers"][0]["env"]
        }

    assert "NO_GCE_CHECK" not in render_env()
    assert render_env(**{"iam.gke.io/gcp-service-account": "a"})["NO_GCE_CHECK"] == "false"


def test_changed_code_requires_new_release(cluster):
    before = cluster.request(f"{APPS_API}/deployments/loaders")
    for change in ("image=feedline:2", "pipelines=other"):
        error_message = cluster.run_helm(
            "upgrade", "loaders", CHART, "--reuse-values", "--set", change, should_succeed=False
        )
        assert "would break the jobs" in error_message
    cluster.run_helm("install", "loaders-2", CHART, "--set=image=feedline:2")
    assert cluster.request(f"{APPS_API}/deployments/loaders") == before
    # Where Helm's `lookup` is unavailable, the API server rejects the changed selector.
    selectors = [
        render_chart(image=f"feedline:{tag}")["Deployment"]["spec"]["selector"] for tag in (1, 2)
    ]
    assert selectors[0] != selectors[1]


def test_non_default_values_are_accepted(cluster):
    kinds = {
        "keda.sh/v1alpha1": ["ScaledObject"],
        "monitoring.coreos.com/v1": ["PodMonitor", "PrometheusRule"],
    }
    paths = [
        define_custom_resource(cluster, *api.split("/"), kind)
        for api, names in kinds.items()
        for kind in names
    ]
    text = "a: b\n---\n{{ fail }} #"
    values = {
        "image": "feedline@sha256:" + "0" * 64,
        "credentials": {"existingSecret": "custom"},
        "serviceAccount": {"annotations": {"note": text}},
        "autoscaling": {"mode": "keda", "prometheus": "http://prometheus:9090"},
        "monitoring": {"labels": {"release": "stack"}},
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "c4"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/app/data", "readOnly": True}],
        "env": [{"name": "NOTE", "value": text}],
        "args": [text],
        "podLabels": {"team": "1"},
        "podAnnotations": {"note": text},
        "nodeSelector": {"pool": "cpu"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
    }
    cluster.run_helm("install", "full", CHART, "--values=-", input=json.dumps(values))
    spec = cluster.request(f"{APPS_API}/deployments/full")["spec"]["template"]["spec"]
    admit_pod(cluster, spec)
    (container,) = spec["containers"]
    assert container["args"][-1] == container["env"][-1]["value"] == text
    assert container["args"][0] == "/app/pipelines.py" and spec["nodeSelector"] == {"pool": "cpu"}
    scaler, monitor, rules = (cluster.request(f"{path}/full")["spec"] for path in paths)
    job = monitor["podMetricsEndpoints"][0]["relabelings"][0]["replacement"]
    assert f"job='{job}'" in scaler["triggers"][0]["metadata"]["query"]
    assert all(f"job='{job}'" in rule["expr"] for rule in rules["groups"][0]["rules"])
    minimal_values = (
        "image=a:1,credentials.insecure=true,autoscaling.mode=fixed,networkPolicy.enabled=false"
    )
    cluster.run_helm("install", "minimal", CHART, "--set", minimal_values)


def define_custom_resource(cluster, group, version, kind):
    """Defines a custom resource `kind` with an open schema, and returns its API path."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    plural = f"{kind.lower()}s"
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    name = f"{plural}.{group}"
    cluster.request(definitions, {"metadata": {"name": name}, "spec": spec})
    wait_until(lambda: "InitialNamesAccepted" in str(cluster.request(f"{definitions}/{name}")))
    return f"/apis/{group}/{version}/namespaces/ml/{plural}"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("image=feedline", "fixed tag"),
        ("image=feedline:latest", "fixed tag"),
        ("autoscaling.mode=keda", "set autoscaling.prometheus"),
        ("autoscaling.min=99", "more than autoscaling.max"),
        ("autoscalling.max=3", "autoscalling"),
        ("resources.limits.cpu=null", "cpu"),
        ("files.a=b", "--set-file pipelines"),
    ],
)
def test_invalid_values_are_rejected(setting, message):
    assert message in run_tool(
        "helm", "template", "a", CHART, "--set=image=a:1", "--set", setting, should_succeed=False
    )


def test_chart_lints_and_preserves_code_bytes(cluster):
    run_tool("helm", "lint", "--strict", CHART, "--set=image=a:1")
    (name,) = (
        volume["configMap"]["name"]
        for volume in get_pod_spec(cluster)["volumes"]
        if "configMap" in volume
    )
    stored = cluster.request(f"{CORE_API}/configmaps/{name}")["binaryData"]["pipelines.py"]
    assert base64.b64decode(stored).decode() == PIPELINES


def start_worker(cluster, directory, corpus):
    pod = Pod(cluster, get_pod_spec(cluster), directory, cwd=corpus)
    service = cluster.request(f"{CORE_API}/services/loaders")["spec"]
    pod.address = f"{pod.ip}:{service['ports'][0]['port']}"
    return pod


def test_rendered_workers_pass_probes_require_token_and_drain(cluster, corpus, tmp_path):
    secret_data = cluster.request(f"{CORE_API}/secrets/loaders-trainer")["data"]
    (tmp_path / "ca").write_bytes(base64.b64decode(secret_data["ca.crt"]))
    token = base64.b64decode(secret_data["token"]).decode()
    credentials = Credentials(tls_ca=tmp_path / "ca", tls_server_name="loaders.ml.svc", token=token)
    with ExitStack() as stack:
        pods = [
            stack.enter_context(start_worker(cluster, tmp_path / name, corpus)) for name in "ab"
        ]
        wait_until(lambda: all(pod.probe("startup") for pod in pods), 120)
        assert all(pod.probe(kind) for pod in pods for kind in ("readiness", "liveness"))
        options = {"workers": [pod.address for pod in pods], "batch_size": 64}
        with pytest.raises(WorkerError, match="needs a token"):
            Loader("train", **options, credentials=replace(credentials, token=None))
        pod_env = {**pods[0].env, "FEEDLINE_TLS_SERVER_NAME": "loaders"}
        assert (
            pods[1].address
            in run_feedline("top", *options["workers"], "--once", env=pod_env).stdout
        )

        with Loader("train", **options, credentials=credentials, prefetch_bytes=1) as loader:
            expected = take(loader, 100)
            loader.reset()
            actual = take(loader, 20)
            pods[0].process.terminate()
            wait_until(lambda: not pods[0].probe("readiness"))
            actual += take(loader, 80)
            assert pods[0].process.wait(get_pod_spec(cluster)["terminationGracePeriodSeconds"]) == 0
        assert list(map(to_comparable, actual)) == list(map(to_comparable, expected))


def test_example_job_is_admitted_and_trains_on_two_hosts(cluster, corpus, tmp_path):
    service, job = yaml.safe_load_all((DEPLOY / "trainer" / "job.yaml").read_text())
    cluster.request(f"{CORE_API}/services?fieldValidation=Strict", service)
    job = cluster.request("/apis/batch/v1/namespaces/ml/jobs?fieldValidation=Strict", job)
    template = job["spec"]["template"]
    admit_pod(cluster, template["spec"])
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    job_env = {
        variable["name"]: variable.get("value")
        for variable in template["spec"]["containers"][0]["env"]
    }
    ips = [pick_loopback_address() for _ in range(job["spec"]["completions"])]
    with ExitStack() as stack:
        worker = stack.enter_context(start_worker(cluster, tmp_path / "worker", corpus))
        name, port = job_env["WORKERS"].split(":")
        # These replace the cluster's DNS.
        address_env = {
            "WORKERS": f"{worker.ip}:{port}",
            "FEEDLINE_TLS_SERVER_NAME": name,
            "COORDINATOR": job_env["COORDINATOR"].replace("trainer-0.trainer", ips[0]),
        }
        hosts = [
            stack.enter_context(
                Pod(
                    cluster,
                    template["spec"],
                    tmp_path / ip,
                    cwd=DEPLOY / "trainer",
                    env={**address_env, "JOB_COMPLETION_INDEX": str(index)},
                    ip=ip,
                )
            )
            for index, ip in enumerate(ips)
        ]
        assert [host.process.wait(240) for host in hosts] == [0, 0]
        (last_line,) = {host.process.stdout.readlines()[-1] for host in hosts}
    assert last_line.endswith("tokens in 100 steps\n") and int(last_line.split()[0]) > 100 * 32 * 50
