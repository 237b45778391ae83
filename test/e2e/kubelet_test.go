//go:build e2e

package e2e

import (
	"cmp"

	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/keyutil"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const (
	nodeName = "node-1"
	system   = "keybridge-system"
)

// cluster is an API server and containerd without a kubelet, for the calls that a real one would never
// make, and for the many cases that would each take a minute in [realCluster]. Its methods turn a pod into CRI calls.
type cluster struct {
	*containerd
	kubectl   cli
	apiServer *os.Process
}

func startCluster(t *testing.T, l *lab.Lab) *cluster {
	t.Helper()
	useDefaultPaths(t, l)

	c := new(cluster)
	c.kubectl, _, c.apiServer = startAPIServer(t, l, lab.Node4, "--endpoint-reconciler-type=none")
	c.containerd = startContainerd(t, l)
	output, err := command(t, "make", "-C", lab.Root, "-o", "build", "image",
		"BUILDER=podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none --root "+l.Path("servers", "build")+" --runroot "+l.Path("servers", "build-run")).CombinedOutput()
	require.NoError(t, err, "%s", output)
	c.load(lab.Root + "/dist/keybridge-image.tar")
	return c
}

// startAPIServer runs one on the node, with etcd. Its kubeconfig is the operator's.
func startAPIServer(t *testing.T, l *lab.Lab, addr string, flags ...string) (kubectl cli, kubeconfig string, server *os.Process) {
	t.Helper()
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	require.NoError(t, err)
	dir, signer := l.Path("servers", "api"), l.WriteFile("servers/signer.key", string(key))
	startServer(t, l, "etcd", "--data-dir", l.Path("servers", "etcd"), "--listen-client-urls", "http://127.0.0.1:2379", "--advertise-client-urls", "http://127.0.0.1:2379")
	server = startServer(t, l, "kube-apiserver", append(flags, "--allow-privileged", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir="+dir, "--advertise-address="+addr,
		"--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/16",
		"--token-auth-file="+l.WriteFile("servers/tokens.csv", "operator,operator,1,system:masters"),
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file="+signer, "--service-account-signing-key-file="+signer)...).Process
	l.Eventually("it has made its key", func() bool { _, err := os.Stat(dir + "/apiserver.key"); return err == nil })
	ca, err := os.ReadFile(dir + "/apiserver.crt")
	require.NoError(t, err)
	kubeconfig = l.WriteFile("servers/admin.conf", lab.Encode(JSON{
		"current-context": "a", "contexts": []JSON{{"name": "a", "context": JSON{"cluster": "a", "user": "a"}}},
		"clusters": []JSON{{"name": "a", "cluster": JSON{"server": "https://" + addr + ":6443", "certificate-authority-data": ca}}},
		"users":    []JSON{{"name": "a", "user": JSON{"token": "operator"}}},
	}))
	kubectl = cli{l, "kubectl", []string{"KUBECONFIG=" + kubeconfig}}
	kubectl.await("get", "--raw", "/readyz")
	return kubectl, kubeconfig, server
}

func (c *cluster) get(out any, args ...string) {
	require.NoError(c.t, json.Unmarshal([]byte(c.kubectl.do(append(args, "-o", "json")...)), out))
}

// submit sends a pod through admission, and returns it as it was admitted, with kubectl's warnings.
func (c *cluster) submit(pod *corev1.Pod, flags ...string) (*corev1.Pod, error) {
	pod.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
	pod.Spec.NodeName = cmp.Or(pod.Spec.NodeName, nodeName)
	data, err := json.Marshal(pod)
	require.NoError(c.t, err)
	output, err := c.kubectl.try(append([]string{"create", "-o", "json", "-f", c.lab.WriteFile("servers/pod.json", string(data))}, flags...)...)
	if err != nil {
		return nil, fmt.Errorf("%w: %s", err, output)
	}
	admitted := new(corev1.Pod)
	return admitted, json.Unmarshal([]byte(output), admitted)
}

func (c *cluster) create(pod *corev1.Pod) *corev1.Pod {
	c.t.Helper()
	admitted, err := c.submit(pod)
	require.NoError(c.t, err)
	return admitted
}

// podOf does a controller's part: it makes a pod from a workload's template.
func (c *cluster) podOf(namespace, workload, name string) *corev1.Pod {
	var object struct {
		Spec struct{ Template corev1.PodTemplateSpec }
	}
	c.get(&object, "get", "-n", namespace, workload)
	pod := &corev1.Pod{ObjectMeta: object.Spec.Template.ObjectMeta, Spec: object.Spec.Template.Spec}
	pod.Namespace, pod.Name = namespace, name
	return pod
}

func (c *cluster) sandboxOf(pod *corev1.Pod) (*sandbox, error) {
	return c.runSandbox(&cri.PodSandboxMetadata{Name: pod.Name, Namespace: pod.Namespace, Uid: string(pod.UID)}, pod.Annotations, pod.Spec.HostNetwork)
}

// start runs a pod's sandbox, and with daemons set all of its containers.
func (c *cluster) start(pod *corev1.Pod, daemons bool) *sandbox {
	c.t.Helper()
	s, err := c.sandboxOf(pod)
	require.NoError(c.t, err)
	for _, container := range pod.Spec.Containers {
		if daemons {
			s.start(c.configOf(pod, container))
		}
	}
	return s
}

func (c *cluster) configOf(pod *corev1.Pod, container corev1.Container) *cri.ContainerConfig {
	var settings corev1.ConfigMap
	c.get(&settings, "get", "-n", system, "configmap/keybridge")
	env := map[string]string{"KUBERNETES_SERVICE_HOST": lab.Node4, "KUBERNETES_SERVICE_PORT": "6443"}
	for _, v := range container.Env {
		switch from := v.ValueFrom; {
		case from == nil:
			env[v.Name] = v.Value
		case from.ConfigMapKeyRef != nil:
			env[v.Name] = settings.Data[from.ConfigMapKeyRef.Key]
		case from.FieldRef.FieldPath == "spec.nodeName":
			env[v.Name] = pod.Spec.NodeName
		}
	}
	config := containerConfig(container.Name, container.Image)
	for name, value := range env {
		config.Envs = append(config.Envs, &cri.KeyValue{Key: name, Value: []byte(value)})
	}
	for _, word := range append(container.Command, container.Args...) {
		config.Command = append(config.Command, regexp.MustCompile(`\$\(\w+\)`).ReplaceAllStringFunc(word, func(v string) string { return env[v[2:len(v)-1]] }))
	}
	for _, mount := range container.VolumeMounts {
		volume := pod.Spec.Volumes[slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
		out := &cri.Mount{ContainerPath: mount.MountPath, HostPath: c.hostPath(pod, volume, settings.Data), Readonly: mount.ReadOnly}
		if mount.MountPropagation != nil {
			out.Propagation = cri.MountPropagation_PROPAGATION_HOST_TO_CONTAINER
		}
		config.Mounts = append(config.Mounts, out)
	}

	given, security := container.SecurityContext, config.Linux.SecurityContext
	security.ReadonlyRootfs = given.ReadOnlyRootFilesystem != nil && *given.ReadOnlyRootFilesystem
	security.NoNewPrivs = given.AllowPrivilegeEscalation != nil && !*given.AllowPrivilegeEscalation
	if given.RunAsUser != nil {
		security.RunAsUser = &cri.Int64Value{Value: *given.RunAsUser}
	}
	words := func(list []corev1.Capability) []string { return strings.Fields(strings.Trim(fmt.Sprint(list), "[]")) }
	security.Capabilities = &cri.Capability{AddCapabilities: words(given.Capabilities.Add), DropCapabilities: words(given.Capabilities.Drop)}
	return config
}

func (c *cluster) hostPath(pod *corev1.Pod, volume corev1.Volume, files map[string]string) string {
	if volume.HostPath != nil && *volume.HostPath.Type == corev1.HostPathFile {
		return volume.HostPath.Path
	}
	if volume.HostPath != nil {
		path := strings.NewReplacer("/opt/cni/bin", c.lab.Path("cni"), "/etc/cni/net.d", c.lab.Path("net.d"), "/sys/fs/cgroup", c.lab.Path("cgroup")).Replace(volume.HostPath.Path)
		require.NoError(c.t, os.MkdirAll(path, 0o755))
		return path
	}
	if volume.Projected != nil {
		ca, err := os.ReadFile(c.lab.Path("servers", "api", "apiserver.crt"))
		require.NoError(c.t, err)
		files = map[string]string{"ca.crt": string(ca), "namespace": pod.Namespace, "token": c.token(pod.Namespace, pod.Spec.ServiceAccountName, "--bound-object-kind=Pod", "--bound-object-name="+pod.Name)}
		volume.Name = "account"
	}
	return c.project(pod.Name, volume.Name, files)
}

// project writes or updates a pod's volume.
func (c *cluster) project(pod, volume string, files map[string]string) (dir string) {
	for name, content := range files {
		path := c.lab.WriteFile(filepath.Join("servers", "volumes", pod, volume, name), content)
		dir = filepath.Dir(path)
		require.NoError(c.t, errors.Join(os.Chmod(path, 0o644), os.Chmod(dir, 0o755)))
	}
	return dir
}

func (c *cluster) token(namespace, account string, flags ...string) string {
	return c.kubectl.do(append([]string{"create", "token", "-n", namespace, account}, flags...)...)
}
