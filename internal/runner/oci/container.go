package oci

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

const secretVariable = "KEYBRIDGE_SECRET"

// A container is a bundle under the policy.
type container struct {
	*bundle
	config      *config.Config
	args        cniargs.Args
	annotations map[string]string
	// allow takes the place of the plugin's default, unless it is nil.
	allow map[settings.Name]bool
	// hasOwnSecret is false where the operator's default stands in.
	hasOwnSecret bool
	values       settings.Values
	// onPort is the command that is to get the forwarded port, or empty.
	onPort string
}

func (w *wrapper) readContainer(dir string) (*container, error) {
	b, err := readBundle(dir)
	if err != nil {
		return nil, err
	}
	return w.container(b)
}

func (w *wrapper) container(b *bundle) (*container, error) {
	if w.policy().problems != nil {
		return nil, w.policy().problems
	}
	c := &container{bundle: b, annotations: maps.Clone(b.spec.Annotations)}
	maps.DeleteFunc(c.annotations, func(key, _ string) bool { return !settings.IsAnnotation(key) })
	c.config, _ = w.policy().config()
	variables := b.variables()
	imageErr := b.checkImage()
	if !w.policy().environment && imageErr != nil {
		return nil, imageErr
	}
	if w.policy().environment {
		c.args = variables
	}
	c.takeOnPort()
	if _, err := cniargs.Encode(c.args); err != nil {
		return nil, err
	}
	if w.policy().entry["allow"] == nil && imageErr == nil && !c.config.ForcesSecret() {
		c.trustAnnotations()
	}
	policy := c.config.Policy
	policy.RequireSecret = false // A container without a secret may yet share a tunnel.
	merged, err := resolve.MergeSettings(&policy, c.args, c.annotations)
	if err != nil {
		return nil, err
	}
	c.values = merged.Values
	c.hasOwnSecret = merged.Settings.FromJob(settings.Secret)
	if c.onPort != "" && c.values.Secret != "" && !c.values.Forward.Wanted {
		return nil, fmt.Errorf("%s needs a forwarded port: add the annotation keybridge/forward=natpmp", onPortAnnotation)
	}
	_, isNamed := variables.Get(secretVariable)
	if c.values.Secret == "" && !w.policy().environment && isNamed {
		return nil, fmt.Errorf(`KEYBRIDGE_ variables count only with "environment": true in %s: `+
			`set that, or use --annotation keybridge/secret=NAME`,
			policyPath())
	}
	return c, nil
}

// takeOnPort keeps that setting from the plugin, since it is the runtime's own.
func (c *container) takeOnPort() {
	variable, _ := c.args.Get(onPortVariable)
	c.onPort = strings.TrimSpace(cmp.Or(variable, c.annotations[onPortAnnotation]))
	c.args = slices.DeleteFunc(slices.Clone(c.args), func(pair cniargs.Pair) bool { return pair.Key == onPortVariable })
	delete(c.annotations, onPortAnnotation)
}

// variables returns those of the container's that are meant for keybridge.
func (b *bundle) variables() (variables cniargs.Args) {
	for _, variable := range b.spec.Process.Env {
		key, value, _ := strings.Cut(variable, "=")
		if strings.HasPrefix(strings.ToUpper(key), "KEYBRIDGE_") {
			variables = append(variables, cniargs.Pair{Key: key, Value: value})
		}
	}
	return variables
}

// trustAnnotations allows what the engine's user has asked for, who could as well run the container in clear.
// A variable may be the image's, and would take the annotation's place.
func (c *container) trustAnnotations() {
	c.allow = map[settings.Name]bool{}
	byDefault := settings.DefaultAllow(false, false)
	for _, setting := range settings.All() {
		_, isDefault := byDefault[setting.Name]
		_, isAnnotated := c.annotations[settings.AnnotationPrefix+string(setting.Name)]
		_, isVariable := c.args.Get(setting.Arg)
		if isDefault || isAnnotated && !isVariable {
			c.allow[setting.Name] = true
			c.config.Allow.Permit(setting.Name)
		}
	}
}
