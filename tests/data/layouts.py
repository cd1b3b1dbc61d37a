"""Small copies of torchvision's image-classification sets, each in its real on-disk format.

Every set has a dark image of its first class and a bright one of its second, in each split.
"""

import bz2
import gzip
import io
import json
import pickle
import struct
import tarfile

import h5py
import lmdb
import numpy as np
from scipy.io import savemat

from tests.data.opening import picture, write

SHADES = (0, 255)


def flat(*shape):
    return np.stack([np.full(shape, shade, np.uint8) for shade in SHADES])


def pictures(folder, *names):
    for name, shade in zip(names, SHADES, strict=True):
        picture(folder / name, shade, mode="RGB")


def idx(array, code=8):
    return (
        struct.pack(f">{array.ndim + 1}I", code << 8 | array.ndim, *array.shape) + array.tobytes()
    )


def mnist_files(prefixes=("train", "t10k")):
    parts = {"images-idx3": flat(28, 28), "labels-idx1": np.arange(2, dtype=np.uint8)}
    return {f"{prefix}-{part}-ubyte": idx(parts[part]) for prefix in prefixes for part in parts}


def mnist(root, name, prefixes=("train", "t10k")):
    for file, content in mnist_files(prefixes).items():
        write(root / name / "raw" / file, content)


def qmnist(root):
    for split in ("train", "test"):
        write(root / f"QMNIST/raw/qmnist-{split}-images-idx3-ubyte", idx(flat(28, 28)))
        facts = np.array([[0] + [7] * 7, [1] + [7] * 7], ">i4")
        write(root / f"QMNIST/raw/qmnist-{split}-labels-idx2-int", idx(facts, 12))


def cifar(folder, files, meta, prefix):
    for file in files:
        write(folder / file, pickle.dumps({"data": flat(3072), f"{prefix}labels": [0, 1]}))
    write(folder / meta, pickle.dumps({f"{prefix}label_names": ["plane", "car"]}))


def usps(root):
    lines = [f"{y + 1} " + " ".join(f"{i}:{2 * y - 1}" for i in range(1, 257)) for y in (0, 1)]
    for file in ("usps.bz2", "usps.t.bz2"):
        write(root / file, bz2.compress("\n".join(lines).encode()))


def svhn(root):
    for split in ("train", "test"):
        savemat(
            root / f"{split}_32x32.mat", {"X": np.moveaxis(flat(32, 32, 3), 0, 3), "y": [[10], [1]]}
        )


def stl10(root):
    for split in ("train", "test", "unlabeled"):
        write(root / f"stl10_binary/{split}_X.bin", flat(3, 96, 96).tobytes())
        write(root / f"stl10_binary/{split}_y.bin", bytes([1, 2]))
    write(root / "stl10_binary/class_names.txt", "airplane\nbird\n")


def gtsrb(root):
    pictures(root / "gtsrb/GTSRB/Training", "00000/a.ppm", "00001/a.ppm")
    pictures(root / "gtsrb/GTSRB/Final_Test/Images", "a.ppm", "b.ppm")
    write(root / "gtsrb/GT-final_test.csv", "Filename;ClassId\na.ppm;0\nb.ppm;1\n")


def fer2013(root):
    uses = ("Training", "PublicTest")
    rows = [f"{y},{' '.join([str(SHADES[y])] * 2304)},{use}" for use in uses for y in (0, 1)]
    write(root / "fer2013/fer2013.csv", "\n".join(["emotion,pixels,Usage", *rows]))


def pcam(root):
    for split in ("train", "test"):
        for key, array in {"x": flat(96, 96, 3), "y": np.arange(2).reshape(2, 1, 1, 1)}.items():
            path = write(root / f"pcam/camelyonpatch_level_2_split_{split}_{key}.h5", "")
            with h5py.File(path, "w") as file:
                file[key] = array


def dtd(root):
    pictures(root / "dtd/dtd/images", "banded/a.jpg", "dotted/a.jpg")
    for split in ("train", "test"):
        write(root / f"dtd/dtd/labels/{split}1.txt", "banded/a.jpg\ndotted/a.jpg\n")


def flowers(root):
    pictures(root / "flowers-102/jpg", "image_00001.jpg", "image_00002.jpg")
    savemat(root / "flowers-102/imagelabels.mat", {"labels": [1, 2]})
    savemat(root / "flowers-102/setid.mat", {"trnid": [1, 2], "tstid": [1, 2]})


def food(root):
    pictures(root / "food-101/images", "pie/1.jpg", "soup/1.jpg")
    for split in ("train", "test"):
        write(
            root / f"food-101/meta/{split}.json", json.dumps({"soup": ["soup/1"], "pie": ["pie/1"]})
        )


def cars(root):
    folder = root / "stanford_cars"
    records = np.array([(1, "1.jpg"), (2, "2.jpg")], [("class", "O"), ("fname", "O")])
    names = np.array(["Coupe 2012", "Van 2007"], object)
    savemat(write(folder / "devkit/cars_meta.mat", ""), {"class_names": names})
    for split, file in (
        ("train", "devkit/cars_train_annos"),
        ("test", "cars_test_annos_withlabels"),
    ):
        pictures(folder / f"cars_{split}", "1.jpg", "2.jpg")
        savemat(folder / f"{file}.mat", {"annotations": records})


def folders(folder, splits, first, second):
    for split in splits:
        pictures(folder / split, first, second)


def lfw(root):
    pictures(root / "lfw-py/lfw_funneled", "A/A_0001.jpg", "B/B_0001.jpg")
    write(root / "lfw-py/lfw-funneled.tgz", "")
    write(root / "lfw-py/lfw-names.txt", "A\t1\nB\t1\n")
    for split in ("Train", "Test"):
        write(root / f"lfw-py/peopleDev{split}.txt", "2\nA\t1\nB\t1\n")


def tar(members, mode="w"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def imagenet(root):
    """The three archives, as they are published."""
    jpegs = [picture(root / ".made" / f"{shade}.jpg", shade).read_bytes() for shade in SHADES]
    train = {f"n0{y}.tar": tar({f"n0{y}_1.JPEG": jpegs[y]}) for y in (0, 1)}
    write(root / "ILSVRC2012_img_train.tar", tar(train))
    write(root / "ILSVRC2012_img_val.tar", tar({f"val_{y}.JPEG": jpegs[y] for y in (0, 1)}))
    fields = [(name, "O") for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    synsets = np.array([(1, "n00", "crane", "", 0), (2, "n01", "crane, hoist", "", 0)], fields)
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    devkit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n"}
    devkit = {f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in devkit.items()}
    write(root / "ILSVRC2012_devkit_t12.tar.gz", gzip.compress(tar(devkit)))


def clevr(root):
    scenes = [{"image_filename": f"{y}.png", "objects": [{}] * y} for y in (0, 1)]
    for split in ("train", "val"):
        pictures(root / "clevr/CLEVR_v1.0/images" / split, "0.png", "1.png")
        write(
            root / f"clevr/CLEVR_v1.0/scenes/CLEVR_{split}_scenes.json",
            json.dumps({"scenes": scenes}),
        )


def aircraft(root):
    folder = root / "fgvc-aircraft-2013b/data"
    pictures(folder / "images", "1.jpg", "2.jpg")
    write(folder / "variants.txt", "707-320\nA300 B4\n")
    for split in ("trainval", "test"):
        write(folder / f"images_variant_{split}.txt", "1 707-320\n2 A300 B4\n")


def pet(root):
    pictures(root / "oxford-iiit-pet/images", "Bengal_1.jpg", "pug_1.jpg")
    for split in ("trainval", "test"):
        write(root / f"oxford-iiit-pet/annotations/{split}.txt", "Bengal_1 1 1 1\npug_1 2 2 1\n")


def places(root):
    write(root / "categories_places365.txt", "/a/alley 0\n/b/barn 1\n")
    for folder, listing in (("data_large_standard", "train_standard"), ("val_large", "val")):
        pictures(root / folder, "1.jpg", "2.jpg")
        write(root / f"places365_{listing}.txt", "/1.jpg 0\n/2.jpg 1\n")


def celeba(root):
    names = [f"{i}.jpg" for i in range(4)]
    for pair in (names[:2], names[2:]):
        pictures(root / "celeba/img_align_celeba", *pair)
    lists = {
        "list_eval_partition": ("", [0, 0, 2, 2]),
        "identity_CelebA": ("", [7, 8, 9, 9]),
        "list_attr_celeba": ("4\nBald Smiling \n", ["1 -1", "-1  1"] * 2),
        "list_bbox_celeba": ("4\nx y\n", ["1 1"] * 4),
        "list_landmarks_align_celeba": ("4\nx y\n", ["1 1"] * 4),
    }
    for file, (header, cells) in lists.items():
        rows = "".join(f"{name} {cell}\n" for name, cell in zip(names, cells, strict=True))
        write(root / f"celeba/{file}.txt", header + rows)


def lsun(root):
    scenes = "bedroom bridge church_outdoor classroom conference_room dining_room kitchen "
    scenes += "living_room restaurant tower"
    for split in ("train", "val"):
        for y, scene in enumerate(scenes.split()):
            with (
                lmdb.open(str(root / f"{scene}_{split}_lmdb")) as base,
                base.begin(write=True) as change,
            ):
                if y < 2:
                    change.put(b"key", picture(root / "made.jpg", SHADES[y]).read_bytes())


def caltech101(root):
    folder = root / "caltech101/101_ObjectCategories"
    pictures(folder, "ant/image_0001.jpg", "bass/image_0001.jpg")
    (folder / "BACKGROUND_Google").mkdir()


def sun(root):
    pictures(root / "SUN397", "a/abbey/sun_1.jpg", "b/bakery/shop/sun_1.jpg")
    write(root / "SUN397/ClassName.txt", "/a/abbey\n/b/bakery/shop\n")


def omniglot(root):
    pictures(root / "omniglot-py/images_background", "Greek/c01/1.png", "Latin/c01/1.png")
    write(root / "omniglot-py/images_background.zip", "")


LAYOUTS = {
    **{
        name: lambda root, name=name: mnist(root, name)
        for name in ("MNIST", "FashionMNIST", "KMNIST")
    },
    "EMNIST": lambda root: mnist(root, "EMNIST", ("emnist-byclass-train", "emnist-byclass-test")),
    "QMNIST": qmnist,
    "USPS": usps,
    "CIFAR10": lambda root: cifar(
        root / "cifar-10-batches-py",
        ["test_batch", *(f"data_batch_{i}" for i in range(1, 6))],
        "batches.meta",
        "",
    ),
    "CIFAR100": lambda root: cifar(root / "cifar-100-python", ["train", "test"], "meta", "fine_"),
    "SVHN": svhn,
    "STL10": stl10,
    "GTSRB": gtsrb,
    "FER2013": fer2013,
    "PCAM": pcam,
    "DTD": dtd,
    "Flowers102": flowers,
    "Food101": food,
    "StanfordCars": cars,
    "Country211": lambda root: folders(
        root / "country211", ("train", "test"), "AD/1.jpg", "AE/1.jpg"
    ),
    "RenderedSST2": lambda root: folders(
        root / "rendered-sst2", ("train", "test"), "negative/1.png", "positive/1.png"
    ),
    "LFWPeople": lfw,
    "ImageNet": imagenet,
    "Imagenette": lambda root: folders(
        root / "imagenette2", ("train", "val"), "n01440764/1.JPEG", "n02102040/1.JPEG"
    ),
    "CLEVRClassification": clevr,
    "FGVCAircraft": aircraft,
    "OxfordIIITPet": pet,
    "Places365": places,
    "CelebA": celeba,
    "LSUN": lsun,
    "Caltech101": caltech101,
    "Caltech256": lambda root: pictures(
        root / "caltech256/256_ObjectCategories", "001.ak47/001_0001.jpg", "002.flag/002_0001.jpg"
    ),
    "EuroSAT": lambda root: pictures(root / "eurosat/2750", "Forest/1.jpg", "River/1.jpg"),
    "SUN397": sun,
    "SEMEION": lambda root: np.savetxt(
        root / "semeion.data", np.c_[flat(256) / 255, np.eye(10)[:2]]
    ),
    "Omniglot": omniglot,
    "INaturalist": lambda root: pictures(
        root / "2021_train", "00000_a_b_c_d_e_f_g/1.jpg", "00001_a_b_c_d_e_f_h/1.jpg"
    ),
}
