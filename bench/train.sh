#!/usr/bin/env bash
# Trains every shipped artefact, and the victims and priors that the benchmarks use.
#
#   bench/train.sh DATA [STAGE...]
#
# With no STAGE it runs all but `sweeps` and `gpu_targeted`.
# Existing files are kept, and interrupted training resumes. Delete a file to regenerate it.
set -euo pipefail

data=$(cd "${1:?Give the data directory}" && pwd)
shift
cd "$(dirname "$0")/.."
work=bench/work
shipped=models/artefacts
mkdir -p $work

create_file() {
    local out=$1
    shift
    [[ -e $out ]] || fissure "$@" --out "$out"
}

# NAME NETWORK DATA [FLAG...]
train_classifier() {
    create_file "$work/$1.safetensors" prepare classifier "fissure.models.$2" "$data/$3" --bf16 "${@:4}"
}

# NAME NETWORK DATA [FLAG...]
train_victim() {
    train_classifier "$@"
    create_file "$work/$1.onnx" export "fissure.models.$2" --weights "$work/$1.safetensors"
}

robust=fissure.models.cifar:resnet10=$work/resnet-adv.safetensors
plain=fissure.models.cifar:resnet10=$work/resnet.safetensors

demo() {
    train_classifier lenet mnist:lenet mnist_train.npz --epochs 6 --shift 1
    create_file $shipped/demo-lenet.onnx export fissure.models.mnist:lenet --weights $work/lenet.safetensors
}

cifar10_surrogates() {
    train_classifier resnet-adv cifar:resnet10 cifar10_train.npz --epochs 30 --flip --shift 2 --eps 8/255 --pgd-steps 3
    train_classifier resnet cifar:resnet10 cifar10_train.npz --epochs 18 --flip --shift 2
}

bases() {
    cifar10_surrogates
    create_file $shipped/basis-robust.npz prepare basis "$data/cifar10_train.npz" --surrogate "$robust" --limit 2000
    create_file $shipped/basis-non-robust.npz prepare basis "$data/cifar10_train.npz" --surrogate "$plain" --limit 2000
}

fcnet() {
    train_classifier convnet1-star mnist:convnet1 mnist_train.npz --epochs 4 --seed 1
    train_victim fcnet mnist:fcnet mnist_train.npz --epochs 8
}

# For the Energy paper's Table 2 and Figures 2 and 3.
patch_sources() {
    demo
    fcnet
    robust_surrogate
    train_victim resnet cifar:resnet10 cifar10_train.npz --epochs 18 --flip --shift 2
}

mnist() {
    fcnet
    train_victim convnet1 mnist:convnet1 mnist_train.npz --epochs 4
    train_victim convnet2 mnist:convnet2 mnist_train.npz --epochs 4
    create_file $shipped/tremba-mnist.npz prepare tremba "$data/mnist_train.npz" --eps 0.2 --epochs 7 --bf16 \
        --diversity 0 --surrogate fissure.models.mnist:convnet1=$work/convnet1-star.safetensors
}

defended() {
    train_victim resnext-adv cifar:resnext11 cifar10_train.npz --epochs 26 --learning-rate 0.006 --flip --shift 2 \
        --eps 8/255 --pgd-steps 2
    cifar10_surrogates
    create_file $shipped/tremba-cifar10.npz prepare tremba "$data/cifar10_train.npz" --epochs 10 --flip --bf16 \
        --diversity 0 --surrogate "$robust"
}

# OUT [FLAG...]
train_imagenet_generator() {
    create_file "$1" prepare tremba "$data/imagenet-train/images" --labels "$data/imagenet-train/labels.csv" \
        --surrogate timm:resnet18.a1_in1k --surrogate timm:mobilenetv3_small_100.lamb_in1k \
        --width 0.5 --crop 128 --flip --batch-size 8 --bf16 "${@:2}"
}

imagenet() {
    train_imagenet_generator $work/imagenet-untrained.npz --epochs 0
    [ -e $shipped/tremba-imagenet.npz ] || gpu_targeted
    # The shipped file used 896 of the images, and a schedule that followed the clock for 1,650 steps.
    train_gpu_generator $shipped/tremba-imagenet.npz --start $work/imagenet-target0.npz --kappa 10 --diversity 2 \
        --saturation-penalty 0.5 --surrogate-zoom 0.15 --batch-size 32 --learning-rate 0.001 --epochs 53
}

# OUT [FLAG...]. Minutes on a GPU, days on a CPU core.
train_gpu_generator() {
    create_file "$1" prepare tremba "$data/imagenet-train/images" --labels "$data/imagenet-train/labels.csv" \
        --surrogate timm:resnet18.tv_in1k --surrogate timm:efficientnet_b0.ra_in1k \
        --surrogate timm:mobilenetv3_small_100.lamb_in1k --surrogate timm:convnext_atto.d2_in1k \
        --surrogate timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k --one-at-a-time --keep-first-surrogate \
        --flip --zoom --brightness 0.2 --max-gradient-norm 5 --bf16 "${@:2}"
}

gpu_targeted() {
    train_gpu_generator $work/imagenet-target0.npz --target 0 --kappa 10 --diversity 2 --batch-size 64 \
        --learning-rate 0.002 --epochs 154
}

# For the TREMBA paper's sweeps over the target class and the ensemble.
sweeps() {
    for class in 20 40 60 80 100; do
        train_imagenet_generator $work/imagenet-target$class.npz --epochs 22 --target $class
    done
    train_imagenet_generator $work/imagenet-target0-three.npz --epochs 22 --target 0 --surrogate timm:efficientnet_b0.ra_in1k
}

advflow() {
    create_file $work/flow-mnist.npz prepare advflow "$data/mnist_train.npz" --limit 10000 --epochs 1 --width 32
    create_file $work/flow-imagenet.npz prepare advflow "$data/imagenet-train/images" --size 64 --epochs 8 \
        --width 32 --batch-size 16
}

autozoom() {
    create_file $work/autozoom-mnist.npz prepare autozoom "$data/mnist_train.npz" --epochs 1
    create_file $work/autozoom-cifar10.npz prepare autozoom "$data/cifar10_train.npz" --epochs 4
}

textures() {
    create_file $shipped/textures-imagenet.npz prepare textures "$data/imagenet-train/images" --crop 128 --bf16 \
        --drafts 144 --count 48 --batch-size 3 --judged 28 --surrogate timm:resnet18.a1_in1k \
        --surrogate timm:efficientnet_b0.ra_in1k --surrogate timm:resnet50.a1_in1k
}

robust_surrogate() {
    train_classifier convnet-adv cifar:convnet cifar10_train.npz --epochs 25 --flip --shift 2 --eps 3/255 --pgd-steps 1
}

small_textures() {
    cifar10_surrogates
    train_classifier convnet1-star mnist:convnet1 mnist_train.npz --epochs 4 --seed 1
    local flags=(--drafts 64 --count 24 --steps 40 --batch-size 16 --judged 128 --bf16)
    create_file $shipped/textures-cifar10.npz prepare textures "$data/cifar10_train.npz" "${flags[@]}" \
        --surrogate "$plain" --surrogate "$robust"
    create_file $shipped/textures-mnist.npz prepare textures "$data/mnist_train.npz" "${flags[@]}" --eps 0.3 \
        --surrogate fissure.models.mnist:convnet1=$work/convnet1-star.safetensors
}

(($#)) || set -- demo bases mnist imagenet autozoom defended textures small_textures robust_surrogate \
    patch_sources advflow
for stage; do
    "$stage"
done
